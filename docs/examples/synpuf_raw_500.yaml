# Medicare DE-SynPUF claims, through a custom layout.
source: synpuf_raw_500
format: synpuf.sql
files:
  inpatient: "*_Inpatient_Claims_*"
  outpatient: ["*_Outpatient_Claims_*", "*_Carrier_Claims_*"]
  drugs: "*_Prescription_Drug_Events_*"
  beneficiaries: "*_Beneficiary_Summary_*"
cohort: {index: 90, horizon_days: 365}
