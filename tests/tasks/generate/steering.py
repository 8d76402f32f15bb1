"""Tools, and settings that make a random model write chosen words before any grammar holds it."""

UNITS = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Reads it.", "parameters": UNITS}}
    for name in ("indoors", "outdoors")
]
ASKED = [{"role": "user", "content": "How warm?"}]


def writing(text):
    """Each use of a character costs it a step, so any that repeats must do so at once."""
    step, bias = 10_000, {}
    for place, character in enumerate(dict.fromkeys(text)):
        bias[ord(character)] = step * text.count(character) - 100 * (place + 1)
    return {"logit_bias": bias, "frequency_penalty": step, "temperature": 0}
