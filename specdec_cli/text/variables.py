"""The variables that a request may add to those that a chat template always gets."""

import json
from collections.abc import Mapping
from typing import Any

from ..base.errors import SpecdecError
from ..base.wording import Option

NO_EFFORT = "none"
_EFFORTS = ("max", "xhigh", "high", "medium", "low", "minimal")
_CONVERSATION = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
_OWN_OPTIONS = {"enable_thinking": "think", "reasoning_effort": "reasoning_effort"}


class TemplateVariables:
    """The values of the option `template_variables`."""

    kind = dict

    def check(self, name: str, value: Any) -> dict[str, Any]:
        try:
            variables = json.loads(json.dumps(value, default=dict)) if isinstance(value, Mapping) else None
        except ValueError, TypeError, RecursionError:
            variables = None
        if not isinstance(variables, dict):
            raise SpecdecError(t"{Option(name)} must map names to JSON values")
        for key in variables:
            if key in _CONVERSATION:
                raise SpecdecError(
                    t"{Option(name)} cannot set {key}, which comes from the request and the model"
                )
            if key in _OWN_OPTIONS:
                raise SpecdecError(t"{Option(name)} cannot set {key}", t"use {Option(_OWN_OPTIONS[key])}")
        return variables


def effort_variables(effort: str) -> dict[str, Any]:
    """Templates have two names for how hard the model is to think."""
    return {"reasoning_effort": effort, "reasoning_strength": effort}


def nearest_efforts(effort: str) -> list[str]:
    """Return the levels to offer to a template, in order. Of two that are as near, the higher comes first."""
    if effort not in _EFFORTS:
        return [effort]
    place = _EFFORTS.index(effort)
    return sorted(_EFFORTS, key=lambda level: abs(_EFFORTS.index(level) - place))
