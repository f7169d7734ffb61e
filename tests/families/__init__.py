"""The tiny models of each family, one module each, found by being here.

A module has `VARIANTS`: a name -> the transformers config keys that differ from
`tiny_models._SHAPE`. A value of `...` leaves a key out. The key `multimodal` holds the config of a
wrapper, whose `text_config` is the rest. A module may also have:

- `LOST_IN_GGUF`: a variant -> the config keys of the model that its converted file describes;
- `adjust(name, weight)`, which changes a random weight in place;
- `adjust_model(model)`, which fills what is not a float;
- `AS_PUBLISHED`: a `model_type` -> a function that gives a saved folder the layout that the hub's
  files have, where the converter knows only that.

`scripts/pin_gguf.py` writes each variant's file in `pins/`.
"""

import importlib
import pkgutil


def modules():
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def rope(kind, theta=10000.0, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **values}}
