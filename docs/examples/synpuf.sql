-- Medicare DE-SynPUF: wide claims, with up to ten diagnoses in a row. synpuf_raw_500.yaml names the files.

CREATE TABLE raw.outpatient (
    desynpuf_id TEXT NOT NULL, clm_thru_dt DATE NOT NULL,
    icd9_dgns_cd_1 TEXT NOT NULL, icd9_dgns_cd_2 TEXT, icd9_dgns_cd_3 TEXT, icd9_dgns_cd_4 TEXT, icd9_dgns_cd_5 TEXT,
    icd9_dgns_cd_6 TEXT, icd9_dgns_cd_7 TEXT, icd9_dgns_cd_8 TEXT, icd9_dgns_cd_9 TEXT, icd9_dgns_cd_10 TEXT
);
CREATE TABLE raw.inpatient (
    desynpuf_id TEXT NOT NULL, clm_thru_dt DATE NOT NULL,
    icd9_dgns_cd_1 TEXT NOT NULL, icd9_dgns_cd_2 TEXT, icd9_dgns_cd_3 TEXT, icd9_dgns_cd_4 TEXT, icd9_dgns_cd_5 TEXT,
    icd9_dgns_cd_6 TEXT, icd9_dgns_cd_7 TEXT, icd9_dgns_cd_8 TEXT, icd9_dgns_cd_9 TEXT, icd9_dgns_cd_10 TEXT
);
CREATE TABLE raw.drugs (desynpuf_id TEXT NOT NULL, srvc_dt DATE NOT NULL, prod_srvc_id TEXT NOT NULL, days_suply_num DOUBLE);
CREATE TABLE raw.beneficiaries (desynpuf_id TEXT NOT NULL, bene_birth_dt DATE, bene_sex_ident_cd TEXT);

CREATE VIEW claims AS
SELECT *, 'outpatient' AS kind FROM raw.outpatient UNION ALL SELECT *, 'inpatient' FROM raw.inpatient;

CREATE VIEW diagnoses AS
SELECT desynpuf_id AS patient_id, clm_thru_dt AS date, code, kind, 'icd9' AS system
FROM (UNPIVOT claims ON COLUMNS('^icd9_dgns_cd_') INTO NAME slot VALUE code);

CREATE VIEW medications AS
SELECT desynpuf_id AS patient_id, srvc_dt AS date, prod_srvc_id AS code, days_suply_num AS period FROM raw.drugs;

-- Observation ends at the last diagnosis. To count deaths, declare bene_death_dt above and select it as death_date.
CREATE VIEW patients AS
SELECT
    desynpuf_id AS patient_id,
    bene_birth_dt AS birth_date,
    CASE bene_sex_ident_cd WHEN '1' THEN 'male' WHEN '2' THEN 'female' END AS sex
FROM raw.beneficiaries
UNION ALL BY NAME SELECT patient_id, max(date) AS observed_until FROM diagnoses GROUP BY ALL;
