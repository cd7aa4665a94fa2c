"""A fitted LightGBM booster. boosting_cv.py trains them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    import lightgbm


@dataclass(eq=False)
class LightGBMModel:
    booster: "lightgbm.Booster"
    outputs_logit = True

    def decision_function(self, counts: sparse.csr_array) -> np.ndarray:
        return np.asarray(self.booster.predict(sparse.csr_matrix(counts), raw_score=True, num_threads=1))

    def to_bytes(self) -> bytes:
        return self.booster.model_to_string().encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "LightGBMModel":
        import lightgbm

        if b"end of parameters" not in data:  # LightGBM would read past the end
            raise ValueError("the LightGBM model file is truncated")
        return cls(lightgbm.Booster(model_str=data.decode()))
