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


def listing(member, between=""):
    """`member` spells one argument from k and v."""
    separator = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for k, v in c.arguments.items() %}" + member + separator + "{% endfor %}"


VALUE = "{{ v if v is string else v | tojson }}"
BRACES = (
    "{% macro value(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, item in v.items() %}{{ k }}:{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for item in v %}{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
ELEMENTS = (
    "{% macro value(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}"
    "{% for k, item in v.items() %}<q><{{ k }}>{{ value(item) }}<q></{{ k }}>{% endfor %}"
    "{% elif v is sequence %}{% for item in v %}<q><item>{{ value(item) }}<q></item>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
CHANNELS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role != 'assistant' %}<|message|>{{ m.content }}<|over|>{% else %}"
    "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|over|>"
    "<|start|>assistant{% endif %}{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
    " to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}<|im_end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
# In these, the arguments are not JSON, or the text around them varies.
LISTING_TEMPLATES = {
    "tags": template(
        "<call><use={{ c.name }}>" + listing("<set={{ k }}>\n" + VALUE + "\n</set>") + "</use></call>"
    ),
    "pairs": template("<call>{{ c.name }}" + listing("<k>{{ k }}</k><v>" + VALUE + "</v>") + "</call>"),
    "typed": template(
        "<use {{ c.name }} {{ loop.index }}>"
        + listing("<set {{ k }} text={{ v is string }}>" + VALUE + "</set>")
        + "</use>",
        before="<call>",
        after="</call>",
    ),
    "python": template(
        "{{ c.name }}("
        + listing("""{{ k }}={{ "'" + v + "'" if v is string else v | tojson }}""", ", ")
        + ")",
        before="<call>[",
        between=", ",
        after="]</call>",
    ),
    "braces": BRACES + template("<call>{{ c.name }}{{ value(c.arguments) }}</call>"),
    "elements": ELEMENTS + template("<call><q><use {{ c.name }}>{{ value(c.arguments) }}<q></use></call>"),
    "named twice": template("<call>{{ c.name }}:{{ loop.index0 }}[ARGS]" + OBJECT + "}</call>"),
}
TAGS = ("<call>", "</call>", "<q>", "[ARGS]", "<|start|>", "<|channel|>", "<|message|>", "<|over|>")
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["city", "days"],
    "$defs": {"City": {"enum": ["Oslo", "東京"]}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
