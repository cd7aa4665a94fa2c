# MEPS panels of two years each, moved to 2010 and 2011. The first year is the history, and the second the horizon.
source: meps_odd_panels
cohort: {index: 2010-12-31, horizon_days: 365}
