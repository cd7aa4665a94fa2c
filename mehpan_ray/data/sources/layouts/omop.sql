-- OMOP Common Data Model 5.3 and 5.4. Only columns that the model requires are required here.

CREATE TABLE raw.condition_occurrence (
    person_id TEXT NOT NULL, condition_concept_id BIGINT NOT NULL, condition_start_date DATE NOT NULL,
    condition_source_value TEXT, visit_occurrence_id BIGINT, condition_status_concept_id BIGINT,
    condition_status_source_value TEXT
);
CREATE TABLE raw.drug_exposure (
    person_id TEXT NOT NULL, drug_concept_id BIGINT NOT NULL, drug_exposure_start_date DATE NOT NULL,
    drug_exposure_end_date DATE, days_supply BIGINT, route_concept_id BIGINT, route_source_value TEXT
);
CREATE TABLE raw.visit_occurrence (
    visit_occurrence_id BIGINT NOT NULL, visit_concept_id BIGINT NOT NULL, visit_end_date DATE
);
CREATE TABLE raw.person (
    person_id TEXT NOT NULL, gender_concept_id BIGINT, year_of_birth BIGINT, month_of_birth BIGINT, day_of_birth BIGINT
);
CREATE TABLE raw.observation_period (
    person_id TEXT NOT NULL, observation_period_start_date DATE, observation_period_end_date DATE NOT NULL
);
CREATE TABLE raw.death (person_id TEXT NOT NULL, death_date DATE NOT NULL, cause_concept_id BIGINT, cause_source_value TEXT);
CREATE TABLE raw.concept (concept_id BIGINT NOT NULL, concept_name TEXT NOT NULL, vocabulary_id TEXT, concept_code TEXT);
CREATE TABLE raw.concept_ancestor (ancestor_concept_id BIGINT NOT NULL, descendant_concept_id BIGINT NOT NULL);
CREATE TABLE raw.observation (
    person_id TEXT NOT NULL, observation_concept_id BIGINT NOT NULL, observation_date DATE NOT NULL,
    value_as_concept_id BIGINT, observation_source_value TEXT
);
CREATE TABLE raw.procedure_occurrence (
    person_id TEXT NOT NULL, procedure_concept_id BIGINT NOT NULL, procedure_date DATE NOT NULL,
    procedure_source_value TEXT, visit_occurrence_id BIGINT
);
CREATE TABLE raw.measurement (
    person_id TEXT NOT NULL, measurement_concept_id BIGINT NOT NULL, measurement_date DATE NOT NULL,
    value_as_number DOUBLE, value_as_number_unparsed TEXT, value_as_concept_id BIGINT, value_source_value TEXT,
    operator_concept_id BIGINT, unit_concept_id BIGINT, unit_source_value TEXT, visit_occurrence_id BIGINT
);
COMMENT ON TABLE raw.procedure_occurrence IS 'optional from input revision 3';
COMMENT ON TABLE raw.measurement IS 'optional from input revision 3';
COMMENT ON TABLE raw.drug_exposure IS 'optional';
COMMENT ON TABLE raw.visit_occurrence IS 'optional';
COMMENT ON TABLE raw.person IS 'optional';
COMMENT ON TABLE raw.observation_period IS 'optional';
COMMENT ON TABLE raw.death IS 'optional';
COMMENT ON TABLE raw.concept IS 'optional';
COMMENT ON TABLE raw.concept_ancestor IS 'optional';
COMMENT ON TABLE raw.observation IS 'optional';

CREATE VIEW visits AS
SELECT visit_occurrence_id, max(visit_concept_id) AS kind, max(visit_end_date) AS discharge_date
FROM raw.visit_occurrence GROUP BY ALL;

-- Many ETLs date a discharge diagnosis at admission, so a condition counts as known only when its visit ends.
CREATE VIEW diagnoses AS
SELECT
    person_id AS patient_id,
    condition_start_date AS date,
    coalesce(condition_source_value, nullif(condition_concept_id, 0)::TEXT) AS code,
    CASE WHEN condition_source_value IS NULL THEN 'omop' END AS system,
    condition_concept_id AS concept,
    CASE
        WHEN condition_status_concept_id IN (32899, 4033240) THEN 'preliminary'
        WHEN condition_status_concept_id IN (1340204, 4188893, 4214956) THEN 'history'
        WHEN coalesce(condition_status_concept_id, 0) = 0 THEN condition_status_source_value
    END AS status,
    kind,
    discharge_date
FROM raw.condition_occurrence LEFT JOIN visits USING (visit_occurrence_id);

-- Some ETLs copy diagnoses into this table with concept 0, so a drug's source value could bring an outcome in.
-- Others work days_supply out from the end date, so it too is passed on as a stop, to be cut at the index date.
CREATE VIEW medications AS
SELECT
    person_id AS patient_id,
    drug_exposure_start_date AS date,
    drug_concept_id AS code,
    CASE WHEN days_supply > 0 THEN drug_exposure_start_date + least(days_supply, 36525)::INTEGER
        ELSE drug_exposure_end_date END AS stop,
    coalesce(nullif(route_concept_id, 0)::TEXT, route_source_value) AS type,
    name,
    CASE WHEN drug_concept_id = 0 THEN 'drug concept 0' END AS left_out
FROM raw.drug_exposure
LEFT JOIN (
    SELECT concept_id AS drug_concept_id, min(concept_name) AS name FROM raw.concept
    WHERE concept_id IN (SELECT drug_concept_id FROM raw.drug_exposure) GROUP BY ALL
) USING (drug_concept_id);

-- A procedure is billed, so it too is known when its visit ends. Concept 0 is left out, as for drugs.
CREATE VIEW procedures AS
SELECT
    person_id AS patient_id,
    procedure_date AS date,
    coalesce(procedure_source_value, procedure_concept_id::TEXT) AS code,
    kind,
    discharge_date,
    CASE WHEN procedure_concept_id = 0 THEN 'procedure concept 0' END AS left_out
FROM raw.procedure_occurrence LEFT JOIN visits USING (visit_occurrence_id);

CREATE TABLE units AS
FROM (VALUES
    (8554, '%'), (8876, 'mmHg'), (8541, '/min'), (8483, '/min'), (586323, 'Cel'), (9289, 'degF'),
    (9529, 'kg'), (8504, 'g'), (8739, 'lb'), (8582, 'cm'), (9546, 'm'), (9330, 'in'), (9327, 'in'), (9531, 'kg/m2'),
    (8713, 'g/dL'), (8636, 'g/L'), (8840, 'mg/dL'), (8751, 'mg/L'), (8837, 'ug/dL'), (8748, 'ug/L'), (8859, 'ug/mL'),
    (8842, 'ng/mL'), (8817, 'ng/dL'), (8725, 'ng/L'), (8845, 'pg/mL'), (8753, 'mmol/L'), (8749, 'umol/L'),
    (8736, 'nmol/L'), (8729, 'pmol/L'), (9557, 'mEq/L'), (8645, 'U/L'), (8923, 'U/L'), (8848, '10*3/uL'),
    (8815, '10*6/uL'), (9444, '10*9/L'), (8795, 'mL/min'), (720870, 'mL/min/1.73m2'), (9579, 'mmol/mol'), (8723, 'mg/g')
) AS units (unit_concept_id, unit_name);

-- A row with no number may come from a billed code, as for an abnormal finding, so it is known when its visit ends.
CREATE VIEW measurements AS
SELECT
    person_id AS patient_id,
    measurement_date AS date,
    'omop:' || measurement_concept_id AS code,
    value_as_number AS value,
    CASE
        WHEN value_as_number IS NOT NULL THEN NULL
        WHEN value_as_concept_id IN (9191, 45884084, 4126681, 45877985) THEN 'positive'
        WHEN value_as_concept_id IN (9189, 45878583, 9190, 45880296) THEN 'negative'
        ELSE coalesce(value_as_number_unparsed, value_source_value)
    END AS value_text,
    coalesce(unit_name, 'omop:' || nullif(unit_concept_id, 0), unit_source_value) AS unit,
    CASE WHEN operator_concept_id IN (4171756, 4171754) THEN '<' WHEN operator_concept_id IN (4172704, 4171755) THEN '>' END
        AS operator,
    CASE WHEN value_as_number IS NULL AND value_as_number_unparsed IS NULL THEN discharge_date END AS result_date,
    CASE WHEN measurement_concept_id = 0 THEN 'measurement concept 0' END AS left_out
FROM raw.measurement LEFT JOIN units USING (unit_concept_id) LEFT JOIN visits USING (visit_occurrence_id);

CREATE VIEW patients AS
SELECT
    person_id AS patient_id,
    gender_concept_id AS sex,
    try(make_date(year_of_birth, coalesce(month_of_birth, 7), coalesce(day_of_birth, 1))) AS birth_date
FROM raw.person
UNION ALL BY NAME
SELECT person_id AS patient_id, observation_period_start_date AS observed_from, observation_period_end_date AS observed_until
FROM raw.observation_period
UNION ALL BY NAME
SELECT person_id AS patient_id, death_date, cause_source_value AS death_cause, cause_concept_id AS death_concept
FROM raw.death;

-- The vocabulary sends history codes such as Z86.73 to `observation`, as "history of" with the condition as the value.
-- Other source values there may be a questionnaire's numbers, so only ICD's V and Z codes and SNOMED codes are read.
CREATE VIEW past_conditions AS
SELECT * FROM (
    SELECT
        person_id AS patient_id,
        observation_date AS date,
        nullif(regexp_extract(observation_source_value, '(?i)^([VZ]\d[\d.]+|\d{7,18})$'), '') AS code,
        CASE WHEN observation_concept_id IN (1340204, 4188893, 4214956) THEN value_as_concept_id END AS concept
    FROM raw.observation
) WHERE code IS NOT NULL OR concept <> 0;

-- For the concepts in use: each ancestor as omop:ID and as snomed:CODE, and the concept's code after `=`.
CREATE VIEW concept_ancestors AS
WITH used AS (
    SELECT condition_concept_id AS concept FROM raw.condition_occurrence
    UNION SELECT cause_concept_id FROM raw.death
    UNION SELECT concept FROM past_conditions
), pairs AS (
    SELECT ancestor_concept_id AS concept_id, descendant_concept_id AS concept FROM raw.concept_ancestor
    WHERE descendant_concept_id IN (FROM used)
    UNION SELECT concept, concept FROM used WHERE concept <> 0
)
SELECT 'omop:' || concept_id AS ancestor, concept FROM pairs
UNION ALL
SELECT if(concept_id = concept, '=snomed:', 'snomed:') || concept_code, concept
FROM pairs JOIN raw.concept USING (concept_id) WHERE vocabulary_id = 'SNOMED';
