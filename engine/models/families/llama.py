"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2 and SmolVLM's text model."""

from creche.engine.models.families.family import Family, Wrapper

LLAMA = Family(model_type="llama", switches=("attention_bias", "mlp_bias"))

IDEFICS3 = Wrapper(model_type="idefics3", defaults={"model_type": "llama"})

SMOLVLM = Wrapper(model_type="smolvlm", defaults={"model_type": "llama"})
