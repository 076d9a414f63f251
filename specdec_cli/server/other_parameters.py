"""The parameters that other servers have, and that this one does not act on."""

from typing import Any

from .errors import ApiError

# These label a request, or concern a provider's records, caches and speed. None can change the answer.
_HARMLESS = {
    *("model", "client_metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"),
    *("keep_alive", "id_slot", "timings_per_token", "return_progress"),
    # These only tune a sampler that must itself be off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}
# These would change the answer. Each is accepted only with a value that asks for what happens anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    "modalities": (["text"],),
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "background": (False,),
    "conversation": (),
    "moderation": (),
    # Anthropic's
    "thread": (),
    "compaction": (),
    # llama-server's
    "ignore_eos": (False,),
    "mirostat": (0,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "min_keep": (0, 1),
    "n_probs": (0,),
    "samplers": (),
    "lora": ([],),
    "grammar_lazy": (False,),
    # vLLM's and OpenRouter's
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "top_a": (0,),
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "stop_token_ids": ([],),
    "bad_words": ([],),
    "documents": ([],),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "allowed_token_ids", "chat_template", "reasoning"), ()),
    # Ollama's
    "options": ({},),
    "format": ("",),
    "images": ([],),
    "think": (),
    # Our own, which a client cannot set or must spell otherwise
    **dict.fromkeys(("system", "temp", "schema", "raw", "relaxed", "prompt_cache"), ()),
    # Those of another route
    **dict.fromkeys(("messages", "prompt", "input", "instructions", "stop_sequences"), ()),
    **dict.fromkeys(("max_output_tokens", "thinking", "tools", "previous_response_id"), ([],)),
}


def unknown_among(parameters: dict[str, Any]) -> list[str]:
    """Return the names that nobody here knows. A parameter that is known to change the answer is refused."""
    for name, value in parameters.items():
        if name in _NEUTRAL and value not in _NEUTRAL[name]:
            raise unsupported(name)
    return [name for name in parameters if name not in _NEUTRAL and name not in _HARMLESS]


def unsupported(name: str) -> ApiError:
    message = f"{name:.80} is not supported; leave it out"
    # The cause is logged, and a name that we do not know is the client's own text.
    cause = f"{name if name in _NEUTRAL else 'a parameter'} is not supported"
    return ApiError(400, message, name[:80], "unsupported_parameter", cause)
