-- Synthea's CSV export.

CREATE TABLE raw.conditions (
    patient TEXT NOT NULL, start DATE NOT NULL, code TEXT NOT NULL, encounter TEXT, system TEXT, stop TEXT
);
CREATE TABLE raw.medications (
    patient TEXT NOT NULL, start DATE NOT NULL, code TEXT NOT NULL, description TEXT,
    stop DATE DEFAULT '9999-12-31'  -- an empty stop: still being taken
);
CREATE TABLE raw.encounters (
    id TEXT NOT NULL, patient TEXT NOT NULL, start DATE, encounterclass TEXT, code TEXT, reasoncode TEXT
);
CREATE TABLE raw.patients (id TEXT NOT NULL, birthdate DATE, deathdate DATE, gender TEXT);
CREATE TABLE raw.procedures (patient TEXT NOT NULL, code TEXT NOT NULL, start DATE, date DATE, stop DATE, encounter TEXT);
CREATE TABLE raw.observations (
    patient TEXT NOT NULL, date DATE NOT NULL, code TEXT NOT NULL, value DOUBLE NOT NULL, value_unparsed TEXT, units TEXT
);
COMMENT ON TABLE raw.procedures IS 'optional from input revision 3';
COMMENT ON TABLE raw.observations IS 'optional from input revision 3';
COMMENT ON TABLE raw.medications IS 'optional';
COMMENT ON TABLE raw.encounters IS 'optional';
COMMENT ON TABLE raw.patients IS 'optional';

CREATE VIEW encounter_kinds AS SELECT id AS encounter, max(encounterclass) AS kind FROM raw.encounters GROUP BY ALL;

CREATE VIEW diagnoses AS
SELECT patient AS patient_id, start AS date, code, coalesce(system, 'snomed') AS system, kind
FROM raw.conditions LEFT JOIN encounter_kinds USING (encounter);

CREATE VIEW medications AS
SELECT patient AS patient_id, start AS date, code, stop, description AS name FROM raw.medications;

-- Older exports have `date` instead of `start` and `stop`.
CREATE VIEW procedures AS
SELECT patient AS patient_id, coalesce(start, date) AS date, code, kind, stop AS discharge_date
FROM raw.procedures LEFT JOIN encounter_kinds USING (encounter);

-- The simulation computes its quality-of-life scores from the patient's true state. No clinician records them.
CREATE VIEW measurements AS
SELECT
    patient AS patient_id, date, code, value, value_unparsed AS value_text, units AS unit,
    CASE WHEN code IN ('QALY', 'DALY', 'QOLS', '69453-9') THEN 'quality-of-life score or cause of death' END AS left_out
FROM raw.observations;

CREATE VIEW patients AS
SELECT id AS patient_id, birthdate AS birth_date, deathdate AS death_date, gender AS sex FROM raw.patients
UNION ALL BY NAME SELECT patient AS patient_id, reasoncode AS death_cause FROM raw.encounters
    WHERE code = '308646001';  -- death certification

CREATE VIEW contact_dates AS SELECT patient AS patient_id, start AS date FROM raw.encounters;

-- By default Synthea exports ten years, and of earlier conditions only those with a code that is still active.
-- So an export is complete if many patients have a condition that ended earlier and is not active.
CREATE VIEW history_limit AS
WITH closed AS (
    SELECT patient, code, min(try_cast(stop AS DATE)) AS first_stop FROM raw.conditions
    WHERE stop IS NOT NULL GROUP BY ALL
), last_dates AS (SELECT patient, max(start) AS last_date FROM raw.conditions GROUP BY ALL)
SELECT 10 AS years
FROM closed
JOIN last_dates USING (patient)
ANTI JOIN (FROM raw.conditions WHERE stop IS NULL) USING (patient, code)
HAVING 10 * count(DISTINCT patient) FILTER (last_date - first_stop > 11 * 365) <= (SELECT count(*) FROM last_dates);
