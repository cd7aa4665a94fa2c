-- Plain tables.

CREATE TABLE raw.diagnoses (
    patient_id TEXT NOT NULL, date DATE NOT NULL, code TEXT NOT NULL, kind TEXT, system TEXT, status TEXT, certainty TEXT,
    discharge_date DATE
);
CREATE TABLE raw.medications (
    patient_id TEXT NOT NULL, date DATE NOT NULL, code TEXT NOT NULL, type TEXT,
    period DOUBLE DEFAULT '-inf',  -- distinguishes an empty cell from an absent column
    stop DATE DEFAULT '9999-12-31',  -- an empty stop: still being taken
    name TEXT
);
CREATE TABLE raw.procedures (
    patient_id TEXT NOT NULL, date DATE NOT NULL, code TEXT NOT NULL, system TEXT, kind TEXT, discharge_date DATE
);
CREATE TABLE raw.measurements (
    patient_id TEXT NOT NULL, date DATE NOT NULL, code TEXT NOT NULL, value DOUBLE NOT NULL, value_unparsed TEXT,
    unit TEXT, operator TEXT, result_date DATE
);
CREATE TABLE raw.patients (
    patient_id TEXT NOT NULL, observed_from DATE, observed_until DATE, death_date DATE, death_cause TEXT,
    birth_date DATE, sex TEXT, anchor_year BIGINT, anchor_year_group TEXT
);
CREATE TABLE raw.labels (patient_id TEXT NOT NULL, label TEXT NOT NULL, index_date DATE);
COMMENT ON TABLE raw.medications IS 'optional';
COMMENT ON TABLE raw.procedures IS 'optional from input revision 3';
COMMENT ON TABLE raw.measurements IS 'optional from input revision 3';
COMMENT ON TABLE raw.patients IS 'optional';
COMMENT ON TABLE raw.labels IS 'optional';

CREATE VIEW diagnoses AS SELECT * REPLACE (coalesce(certainty, status) AS status) FROM raw.diagnoses;
CREATE VIEW medications AS FROM raw.medications;
CREATE VIEW procedures AS FROM raw.procedures;
CREATE VIEW measurements AS SELECT *, value_unparsed AS value_text FROM raw.measurements;
CREATE VIEW patients AS FROM raw.patients;
CREATE VIEW labels AS FROM raw.labels;
