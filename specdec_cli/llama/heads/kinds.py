"""Choosing the kind of head for a file."""

from ..binding.model import Model
from ..binding.shortlist import with_shortlist
from ..cache.rollback import Rollback
from ..cache.sizing import Sizing
from .assistant import Assistant
from .head import Head

type AnyHead = Head | Assistant


def new_head(model: Model, target: Model, target_rollback: Rollback, sizing: Sizing) -> AnyHead:
    model = with_shortlist(model)
    if model.architecture == "gemma4-assistant":
        return Assistant(model, target, sizing.slots)
    return Head(model, target, target_rollback, sizing)
