from mehpan_ray.data.schema import AGE
from mehpan_ray.models.registry import SHIPPED_SPECS

# The shipped models that a cohort with only diagnoses and medications can fit.
CODE_MODEL_SPECS = {name: spec for name, spec in SHIPPED_SPECS.items() if AGE not in (spec.inputs or ())}
