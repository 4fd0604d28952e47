"""The families that the native decoder runs, by the `model_type` in their config.json.

Every `Family` and `Wrapper` in a file of this folder is found, so a new one needs no line here.
"""

from importlib import import_module
from pkgutil import iter_modules

from creche.engine.models.families import bert
from creche.engine.models.families.family import Family, Wrapper

_MODULES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
_DECLARED = [value for module in _MODULES for value in vars(module).values()]

FAMILIES = {family.model_type: family for family in _DECLARED if isinstance(family, Family)}
WRAPPERS = {wrapper.model_type: wrapper for wrapper in _DECLARED if isinstance(wrapper, Wrapper)}
ENCODERS = {"bert": bert.BERT, "roberta": bert.ROBERTA, "xlm-roberta": bert.ROBERTA, "camembert": bert.ROBERTA}
SWITCHES = {switch for family in FAMILIES.values() for switch in family.switches}
