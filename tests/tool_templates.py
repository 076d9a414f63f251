"""Two tools, and one small chat template for each way in which models write calls."""


def template(call, before="", between="", after="", offer=""):
    """`call` spells one call from c.name, c.arguments and id. Without it, past calls are not written."""
    calls = ""
    if call:
        loop = "{% for t in m.tool_calls %}{% set c, id = t.function, t.id %}"
        separator = "{% if not loop.last %}" + between + "{% endif %}"
        listed = before + loop + call + separator + "{% endfor %}" + after
        calls = "{% if m.tool_calls %}" + listed + "{% endif %}"
    tools = "{% if tools %}Tools: {{ tools | tojson }}" + offer + "{% endif %}"
    turn = "<|im_start|>{{ m.role + '\\n' }}{{ m.tool_call_id or '' }}{{ m.content }}" + calls + "<|im_end|>"
    reply_start = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    return tools + "{% for m in messages %}" + turn + "{% endfor %}" + reply_start


OBJECT = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}'
TEMPLATES = {
    "tagged": template(f"<call>{OBJECT}}}</call>", between=" "),
    "bare": template("{% if not loop.first %}{{ raise_exception('one') }}{% endif %}" + OBJECT + "}"),
    "listed": template(OBJECT + ', "id": "{{ id }}"}', before="[CALLS][", between=", ", after="]"),
    "named": template("[CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
    "described": template(None, offer='Write <call>{"name": <name>, "arguments": <object>}</call>.'),
}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["city", "days"],
    "$defs": {"City": {"enum": ["Oslo", "東京"]}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
