-- MIMIC-III and MIMIC-IV. Where the two name a column differently, both are declared and either will do.

CREATE TABLE raw.diagnoses_icd (
    subject_id TEXT NOT NULL, hadm_id BIGINT NOT NULL, icd_code TEXT, icd_version TEXT, icd9_code TEXT
);
CREATE TABLE raw.admissions (
    subject_id TEXT NOT NULL, hadm_id BIGINT NOT NULL, dischtime DATE NOT NULL, race TEXT, ethnicity TEXT
);
CREATE TABLE raw.prescriptions (
    subject_id TEXT NOT NULL, hadm_id BIGINT, drug TEXT NOT NULL, route TEXT,
    starttime DATE, stoptime DATE, startdate DATE, enddate DATE
);
CREATE TABLE raw.patients (
    subject_id TEXT NOT NULL, gender TEXT, dod DATE, dob DATE, anchor_age BIGINT, anchor_year BIGINT, anchor_year_group TEXT
);
CREATE TABLE raw.procedures_icd (
    subject_id TEXT NOT NULL, hadm_id BIGINT NOT NULL, chartdate DATE, icd_code TEXT, icd9_code TEXT
);
CREATE TABLE raw.labevents (
    subject_id TEXT NOT NULL, itemid TEXT NOT NULL, charttime DATE NOT NULL, storetime DATE, value TEXT, valuenum DOUBLE,
    valueuom TEXT
);
CREATE TABLE raw.omr (
    subject_id TEXT NOT NULL, chartdate DATE NOT NULL, result_name TEXT NOT NULL, result_value DOUBLE NOT NULL,
    result_value_unparsed TEXT
);
COMMENT ON TABLE raw.procedures_icd IS 'optional from input revision 3';
COMMENT ON TABLE raw.labevents IS 'optional from input revision 3';
COMMENT ON TABLE raw.omr IS 'optional from input revision 3';
COMMENT ON TABLE raw.prescriptions IS 'optional';
COMMENT ON TABLE raw.patients IS 'optional';

CREATE VIEW discharges AS SELECT hadm_id, max(dischtime) AS discharge FROM raw.admissions GROUP BY ALL;

-- Diagnoses are coded for billing once the stay is over, so they are not known at admission.
CREATE VIEW diagnoses AS
SELECT
    subject_id AS patient_id,
    discharge AS date,
    coalesce(icd_code, icd9_code) AS code,
    CASE WHEN icd_code IS NULL THEN '9' ELSE icd_version END AS system,
    'inpatient' AS kind
FROM raw.diagnoses_icd LEFT JOIN discharges USING (hadm_id);

CREATE VIEW medications AS
SELECT
    subject_id AS patient_id,
    coalesce(starttime, startdate) AS date,
    drug AS code,
    coalesce(stoptime, enddate, discharge) AS stop,
    route AS type,
    drug AS name
FROM raw.prescriptions LEFT JOIN discharges USING (hadm_id);

CREATE VIEW procedures AS
SELECT
    subject_id AS patient_id,
    CASE WHEN discharge - chartdate BETWEEN 0 AND 365 THEN chartdate ELSE discharge END AS date,
    coalesce(icd_code, icd9_code) AS code,
    'inpatient' AS kind,
    discharge AS discharge_date
FROM raw.procedures_icd LEFT JOIN discharges USING (hadm_id);

-- `charttime` is when the specimen was taken, and `storetime`, which MIMIC-III lacks, when the result was available.
CREATE VIEW measurements AS
SELECT
    subject_id AS patient_id,
    charttime AS date,
    'mimic:' || itemid AS code,
    valuenum AS value,
    CASE WHEN valuenum IS NULL THEN labevents.value END AS value_text,
    valueuom AS unit,
    CASE WHEN prefix(labevents.value, '<') THEN '<' WHEN prefix(labevents.value, '>') THEN '>' END AS operator,
    storetime AS result_date
FROM raw.labevents
UNION ALL BY NAME
SELECT
    subject_id AS patient_id, chartdate AS date, result_name AS code, result_value AS value,
    result_value_unparsed AS value_text
FROM raw.omr;

-- MIMIC-III makes each patient over 89 300 years old at the first admission. They count as 90 then.
CREATE VIEW patients AS
SELECT
    subject_id AS patient_id,
    gender AS sex,
    dod AS death_date,
    CASE
        WHEN first_discharge - dob > 200 * 365 AND getvariable('input_revision') > 2 THEN first_discharge - 33000
        ELSE coalesce(dob, try(make_date(anchor_year - anchor_age, 7, 1)))
    END AS birth_date,
    anchor_year,
    anchor_year_group,
    first_race AS race
FROM (SELECT subject_id, gender, dod, dob, anchor_age, anchor_year, anchor_year_group FROM raw.patients)
LEFT JOIN (
    SELECT subject_id, min(dischtime) AS first_discharge, arg_min(coalesce(race, ethnicity), (dischtime, hadm_id)) AS first_race
    FROM raw.admissions GROUP BY ALL
) USING (subject_id);
