# Measurements that are known by name. A row with any of an analyte's codes becomes the series NAME|UNIT.
#
# codes            LOINC codes, OMOP concept ids, MIMIC item ids, and other names; the name and the title also match
# unit             the canonical unit. Its spellings and SI multiples need no factor
# factors, offsets a value in another unit is value * factor + offset in the canonical unit
# plausible_range  in the canonical unit, and wide enough for any living patient
# unitless         the unit of a value that has none, by the value's range. Absent: the canonical unit is the only one
#                  in use. Empty: the ranges overlap, so such values are a separate series
#
# LOINC codes are copyright Regenstrief Institute, Inc., and available under the licence at loinc.org/license.

sbp:
  title: Systolic blood pressure
  codes: 8480-6 8459-0 omop:3004249 omop:4152194 omop:3018586 mimic:220179 mimic:220050 systolic systolic_bp
    bp_systolic sys_bp blood_pressure_systolic
  unit: mmHg
  plausible_range: [30, 320]

dbp:
  title: Diastolic blood pressure
  codes: 8462-4 8453-3 omop:3012888 omop:4154790 omop:3034703 mimic:220180 mimic:220051 diastolic diastolic_bp
    bp_diastolic dia_bp blood_pressure_diastolic
  unit: mmHg
  plausible_range: [10, 220]

heart_rate:
  title: Heart rate
  codes: 8867-4 omop:3027018 mimic:220045 pulse pulse_rate
  unit: /min
  plausible_range: [15, 320]

respiratory_rate:
  title: Respiratory rate
  codes: 9279-1 omop:3024171 mimic:220210 resp_rate
  unit: /min
  plausible_range: [2, 120]

temperature:
  title: Body temperature
  codes: 8310-5 8331-1 omop:3020891 mimic:223761 mimic:223762 temp
  unit: Cel
  plausible_range: [24, 45]
  unitless: {Cel: [24, 45], degF: [75, 113]}

oxygen_saturation:
  title: Oxygen saturation
  codes: 59408-5 2708-6 omop:40762499 omop:3016502 mimic:220277 spo2
  unit: "%"
  plausible_range: [20, 100]

weight:
  title: Body weight
  codes: 29463-7 3141-9 omop:3025315 omop:3013762
  unit: kg
  plausible_range: [0.3, 500]
  unitless: {}

height:
  title: Body height
  codes: 8302-2 3137-7 omop:3036277 omop:3023540
  unit: cm
  plausible_range: [20, 260]
  unitless: {m: [0.4, 2.6], cm: [100, 260]}

bmi:
  title: Body mass index
  codes: 39156-5 omop:3038553
  unit: kg/m2
  plausible_range: [8, 150]

total_cholesterol:
  title: Total cholesterol
  codes: 2093-3 14647-2 omop:3027114 omop:3019900 mimic:50907 cholesterol cholesterol_total chol tchol
  unit: mg/dL
  plausible_range: [20, 1500]
  factors: {mmol/L: 38.67}
  unitless: {mmol/L: [0.6, 25], mg/dL: [40, 1500]}

hdl:
  title: HDL cholesterol
  codes: 2085-9 14646-4 omop:3007070 omop:3023602 mimic:50904 hdl_c cholesterol_hdl
  unit: mg/dL
  plausible_range: [2, 300]
  factors: {mmol/L: 38.67}
  unitless: {mmol/L: [0.1, 4.5], mg/dL: [6, 300]}

ldl:
  title: LDL cholesterol
  codes: 2089-1 13457-7 18262-6 22748-8 39469-2 omop:3028437 omop:3028288 omop:3009966 mimic:50905 mimic:50906 ldl_c
    cholesterol_ldl
  unit: mg/dL
  plausible_range: [2, 1200]
  factors: {mmol/L: 38.67}
  unitless: {mmol/L: [0.1, 12], mg/dL: [18, 1200]}

triglycerides:
  title: Triglycerides
  codes: 2571-8 14927-8 omop:3022192 mimic:51000 triglyceride
  unit: mg/dL
  plausible_range: [5, 15000]
  factors: {mmol/L: 88.57}
  unitless: {mmol/L: [0.1, 15], mg/dL: [25, 15000]}

glucose:
  title: Blood glucose
  codes: 2345-7 2339-0 14749-6 15074-8 omop:3004501 omop:3000483 mimic:50931 mimic:50809
  unit: mg/dL
  plausible_range: [5, 2700]
  factors: {mmol/L: 18.016}
  unitless: {mmol/L: [0.5, 30], mg/dL: [40, 2700]}

hba1c:
  title: Hemoglobin A1c
  codes: 4548-4 17856-6 59261-8 omop:3004410 omop:3005673 mimic:50852 a1c haemoglobin_a1c
  unit: "%"
  plausible_range: [2, 25]
  factors: {mmol/mol: 0.09148}
  offsets: {mmol/mol: 2.152}
  unitless: {"%": [2, 19.9], mmol/mol: [20, 250]}

creatinine:
  title: Serum creatinine
  codes: 2160-0 38483-4 14682-9 omop:3016723 omop:3051825 omop:3020564 mimic:50912 creat
  unit: mg/dL
  plausible_range: [0.05, 40]
  factors: {umol/L: 0.011312}
  unitless: {mg/dL: [0.05, 19], umol/L: [25, 3500]}

egfr:
  title: Estimated glomerular filtration rate
  codes: 33914-3 48642-3 48643-1 62238-1 69405-9 77147-7 98979-8 omop:3030354 omop:3049187 omop:3053283 omop:40764999
    omop:46236952 mimic:50920 estimated_gfr
  unit: mL/min/1.73m2
  plausible_range: [1, 300]
  factors: {mL/min: 1}

acr:
  title: Urine albumin-to-creatinine ratio
  codes: 9318-7 14959-1 32294-1 omop:3034485 omop:3001802 mimic:51070 uacr albumin_creatinine_ratio
  unit: mg/g
  plausible_range: [0, 100000]
  factors: {mg/mmol: 8.84}
  unitless: {}

urea_nitrogen:
  title: Blood urea nitrogen
  codes: 3094-0 6299-2 omop:3013682 omop:3004295 mimic:51006 bun
  unit: mg/dL
  plausible_range: [0.5, 400]
  factors: {mmol/L: 2.801}
  unitless: {}

sodium:
  title: Serum sodium
  codes: 2951-2 2947-0 omop:3019550 omop:3000285 mimic:50983
  unit: mmol/L
  plausible_range: [90, 210]
  factors: {mEq/L: 1}

potassium:
  title: Serum potassium
  codes: 2823-3 6298-4 omop:3023103 omop:3005456 mimic:50971
  unit: mmol/L
  plausible_range: [1, 12]
  factors: {mEq/L: 1}

calcium:
  title: Serum calcium
  codes: 17861-6 49765-1 2000-8 omop:3006906 mimic:50893
  unit: mg/dL
  plausible_range: [2, 25]
  factors: {mmol/L: 4.008}
  unitless: {mmol/L: [1, 4], mg/dL: [5, 25]}

albumin:
  title: Serum albumin
  codes: 1751-7 omop:3024561 mimic:50862
  unit: g/dL
  plausible_range: [0.3, 8]
  unitless: {g/dL: [0.3, 7], g/L: [9, 80]}

bilirubin:
  title: Total bilirubin
  codes: 1975-2 14631-6 omop:3024128 mimic:50885
  unit: mg/dL
  plausible_range: [0, 90]
  factors: {umol/L: 0.05847}
  unitless: {}

hemoglobin:
  title: Hemoglobin
  codes: 718-7 59260-0 omop:3000963 mimic:51222 haemoglobin hgb hb
  unit: g/dL
  plausible_range: [1, 28]
  factors: {mmol/L: 1.611}
  unitless: {g/dL: [1, 25], g/L: [30, 280]}
