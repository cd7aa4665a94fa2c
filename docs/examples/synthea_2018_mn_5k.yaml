# A Synthea export whose headers were renamed, and which has BAD_DATA in some date cells.
source: synthea_2018_mn_5k
columns:
  patients: {id: pat_id}
  medications: {patient: med_pat_id, start: med_start_date, stop: med_stop_date, code: med_code, description: med_description}
unreadable: drop
cohort: {entry: any, index: 1825, horizon_days: 3650}
