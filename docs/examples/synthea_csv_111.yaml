# A standard Synthea CSV export, under the default cohort rules.
source: synthea_csv_111
