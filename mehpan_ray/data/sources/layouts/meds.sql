-- The Medical Event Data Standard. It leaves the spelling of codes open; these are those of MIMIC_IV_MEDS, omop-meds
-- and meds_etl. The last two name each event's source table, in `table_name` and `table`.

CREATE TABLE raw.data (
    subject_id TEXT NOT NULL, time TIMESTAMP NOT NULL, code TEXT NOT NULL, table_name TEXT, "table" TEXT,
    numeric_value DOUBLE, numeric_value_unparsed TEXT, value DOUBLE, value_unparsed TEXT, text_value TEXT, unit TEXT
);
CREATE TABLE raw.labels (
    subject_id TEXT NOT NULL, prediction_time TIMESTAMP NOT NULL, boolean_value TEXT, categorical_value TEXT
);
COMMENT ON TABLE raw.labels IS 'optional';

-- The models of a run of input revision 1 learned from events that were read without what `is_current` guards.
CREATE MACRO is_current() AS getvariable('input_revision') > 1;

CREATE VIEW source_events AS
SELECT
    subject_id, time, code, if(is_current(), lower(coalesce(table_name, "table", '')), '') AS source_table,
    coalesce(numeric_value, value) AS number, coalesce(numeric_value_unparsed, value_unparsed, text_value) AS text, unit
FROM raw.data;

CREATE TABLE meanings AS
WITH suffixes AS (
    SELECT *, if(is_current(), regexp_extract(code, '//(start|end)$', 1), '') AS suffix
    FROM (SELECT DISTINCT code, source_table FROM source_events)
), names AS (
    SELECT *, if(suffix = '', code, regexp_replace(code, '//(start|end)$', '')) AS name FROM suffixes
), parts AS (
    SELECT
        *,
        regexp_extract(name, '(?i)^(?:DIAGNOSIS//)?(ICD/*(?:9|10)(?:CM)?|SNOMED)/+(.+)$', ['system', 'code']) AS coded,
        string_split(name, '//') AS part,
        lower(regexp_extract(name, '^[^/]*')) AS vocabulary,
        -- Some files say `condition` for every event, so the table decides only among condition vocabularies.
        regexp_matches(source_table, '^condition')
            AND regexp_matches(name, '(?i)^(snomed|icd|read|omop|cim10|kcd|nebraska)') AS is_condition,
        source_table = 'drug_exposure' AS is_drug,
        -- omop-meds gives every condition a suffix, so a SNOMED code with none is a procedure or an observation.
        regexp_matches(source_table, 'procedure|measurement|observation|device|specimen|visit|note|person')
            OR (source_table = '' AND suffix = '' AND part[1] = 'SNOMED' AND bool_or(suffix = 'start') OVER ()) AS is_other
    FROM names
)
SELECT
    code,
    source_table,
    CASE
        WHEN regexp_full_match(name, 'SNOMED/+419620001') AND is_current() OR part[1] = 'MEDS_DEATH' THEN 'death'
        WHEN regexp_full_match(name, 'SNOMED/+184099003') AND is_current() OR part[1] = 'MEDS_BIRTH' THEN 'birth'
        WHEN source_table = 'observation_period' THEN 'period ' || suffix
        WHEN source_table LIKE '%\_era' ESCAPE '\' THEN 'ignored'
        WHEN is_drug OR regexp_matches(name, '(?i)^(RxNorm( Extension)?|NDC|ATC)/') THEN
            CASE WHEN suffix = 'end' THEN 'end' WHEN suffix = 'start' THEN 'begin' ELSE 'given' END
        WHEN suffix = 'end' THEN if(is_condition OR source_table = '' AND coded.code <> '', 'ignored', NULL)
        WHEN vocabulary = 'snomed' AND is_other THEN
            if(source_table IN ('', 'observation'), 'past condition', NULL)
        WHEN is_condition OR coded.code <> '' OR part[1] = 'DIAGNOSIS' THEN 'diagnosis'
        WHEN vocabulary = 'read' AND NOT is_other AND is_current() THEN 'diagnosis'
        WHEN part[1] = 'MEDICATION' AND part[2] IN ('START', 'STOP') THEN lower(part[2])
        WHEN part[1] = 'MEDICATION' AND regexp_matches(part[3], '^(Not |Hold |Delayed$|Stopped|Removed)') THEN 'not given'
        WHEN part[1] = 'MEDICATION' OR vocabulary = 'mimic_iv_drug' AND is_current() THEN 'given'
        WHEN part[1] = 'HOSPITAL_DISCHARGE' OR vocabulary = 'mimic_iv_discharge_location' AND is_current() THEN 'discharge'
        WHEN vocabulary IN ('gender', 'sex', 'mimic_iv_gender') THEN 'sex'
        WHEN getvariable('input_revision') < 3 THEN NULL
        WHEN regexp_matches(name, '(?i)^(PROCEDURE//ICD|ICD9Proc|ICD10PCS)/|^HCPCS//') AND suffix = '' AND
            (part[1] <> 'HCPCS' OR NOT regexp_full_match(part[2], '\w{5}')) THEN 'billed procedure'
        WHEN part[1] = 'PROCEDURE' AND part[2] = 'END' THEN NULL
        WHEN vocabulary IN ('procedure', 'cpt', 'cpt4', 'hcpcs', 'opcs4', 'icd9proc', 'icd10pcs')
            OR source_table LIKE '%procedure%' THEN 'procedure'
        WHEN vocabulary IN ('lab', 'loinc', 'vital', 'vitals', 'measurement', 'mimic_iv_labitem')
            OR source_table = 'measurement'
            OR regexp_matches(name, '^(Blood Pressure|Weight|Height|BMI|eGFR)( |$)') THEN 'measurement'
    END AS meaning,
    CASE
        -- Where it has no code, omop-meds writes the concept id.
        WHEN suffix = 'start' AND (vocabulary LIKE 'omop%' OR vocabulary LIKE 'icd%' AND regexp_full_match(part[2], '\d{6,}'))
            THEN 'omop'
        WHEN coded.system <> '' THEN coded.system
        WHEN vocabulary = 'read' THEN 'read'
    END AS system,
    CASE
        WHEN coded.code <> '' THEN coded.code
        WHEN meaning = 'measurement' THEN
            CASE
                WHEN regexp_matches(name, '^(LAB//\d{5,6}//|MIMIC_IV_LABITEM/)') THEN 'mimic:' || regexp_extract(name, '\d+')
                WHEN len(part) > 1 THEN part[2]
                ELSE regexp_replace(name, '^\w+/', '')
            END
        WHEN part[1] = 'MEDICATION' AND part[2] NOT IN ('START', 'STOP') THEN part[2]
        WHEN len(part) > 1 THEN part[-1]
        ELSE regexp_replace(name, '^[^/]*/', '')
    END AS value,
    CASE WHEN meaning = 'measurement' THEN part[3] END AS code_unit
FROM parts;

CREATE VIEW first_labels AS SELECT subject_id, min(prediction_time) AS first_time FROM raw.labels GROUP BY ALL;

-- Histories are cut by the day, so what came later on the day of the prediction is moved to the next.
CREATE VIEW events AS
SELECT
    subject_id AS patient_id, time, meaning, system, value, number, text, coalesce(unit, code_unit) AS unit,
    time::DATE + ((time > first_time AND time::DATE = first_time::DATE) IS true)::INTEGER AS date
FROM source_events JOIN meanings USING (code, source_table) LEFT JOIN first_labels USING (subject_id);

CREATE VIEW diagnoses AS
SELECT patient_id, date, value AS code, system, kind
FROM events
LEFT JOIN (SELECT DISTINCT patient_id, time, 'inpatient' AS kind FROM events WHERE meaning = 'discharge')
    USING (patient_id, time)
WHERE meaning = 'diagnosis';

CREATE VIEW medications AS
SELECT started.patient_id, started.date, started.value AS code, started.value AS name,
    coalesce(stopped.date, DATE '9999-12-31') AS stop,
    CASE WHEN started.meaning = 'begin' AND started.value = '0' THEN 'drug concept 0' END AS left_out
FROM (FROM events WHERE meaning IN ('start', 'begin')) AS started
ASOF LEFT JOIN (FROM events WHERE meaning IN ('stop', 'end')) AS stopped
    ON started.patient_id = stopped.patient_id AND started.value = stopped.value AND started.time <= stopped.time
UNION ALL
SELECT patient_id, date, value, value, date, CASE WHEN meaning = 'not given' THEN 'not given' END
FROM events WHERE meaning IN ('given', 'not given');

-- ICD procedures, and MIMIC's HCPCS titles, are coded for the bill of a stay, so they are known at its discharge.
CREATE VIEW procedures AS
SELECT billed.patient_id, billed.date, value AS code, 'inpatient' AS kind, discharged.date AS discharge_date,
    CASE WHEN value = '0' THEN 'procedure concept 0' END AS left_out
FROM (FROM events WHERE meaning = 'billed procedure') AS billed
ASOF LEFT JOIN (SELECT patient_id, date FROM events WHERE meaning = 'discharge') AS discharged
    ON billed.patient_id = discharged.patient_id AND billed.time::DATE <= discharged.date
UNION ALL
SELECT patient_id, date, value, NULL, NULL, CASE WHEN value = '0' THEN 'procedure concept 0' END
FROM events WHERE meaning = 'procedure';

CREATE VIEW measurements AS
SELECT patient_id, date, events.value AS code, number AS value, if(number IS NULL, text, NULL) AS value_text, unit,
    CASE WHEN prefix(text, '<') THEN '<' WHEN prefix(text, '>') THEN '>' END AS operator,
    CASE WHEN events.value = '0' THEN 'measurement concept 0' END AS left_out
FROM events WHERE meaning = 'measurement';

CREATE VIEW past_conditions AS
SELECT patient_id, date, value AS code, system FROM events WHERE meaning = 'past condition';

-- The end of a condition or of a prescription is no contact: it may have been planned.
CREATE VIEW contact_dates AS
SELECT DISTINCT patient_id, date FROM events WHERE coalesce(meaning, 'other') IN ('other', 'discharge', 'stop', 'not given');

CREATE VIEW patients AS
SELECT
    patient_id,
    if(meaning = 'death', date, NULL) AS death_date,
    if(meaning = 'birth', date, NULL) AS birth_date,
    if(meaning = 'sex', value, NULL) AS sex
FROM events WHERE meaning IN ('death', 'birth', 'sex')
UNION ALL BY NAME
SELECT patient_id, started.date AS observed_from, ended.date AS observed_until
FROM (FROM events WHERE meaning = 'period start') AS started
ASOF LEFT JOIN (SELECT patient_id AS id, time, date FROM events WHERE meaning = 'period end') AS ended
    ON started.patient_id = ended.id AND started.time <= ended.time;

CREATE VIEW labels AS
SELECT
    subject_id AS patient_id,
    prediction_time::DATE AS index_date,
    coalesce(categorical_value, CASE try_cast(boolean_value AS BOOLEAN) WHEN true THEN 'case' WHEN false THEN 'none' END)
        AS label,
    CASE WHEN prediction_time > first_time THEN 'a later label of the same patient' END AS left_out
FROM raw.labels LEFT JOIN first_labels USING (subject_id);

CREATE VIEW ignored AS
SELECT 'data' AS raw_table, 'not a diagnosis, drug, procedure, measurement, discharge, birth, death or sex' AS reason, count(*) AS rows
FROM source_events LEFT JOIN meanings USING (code, source_table) WHERE coalesce(meaning, 'ignored') = 'ignored';
