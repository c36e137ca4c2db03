"""Regular expressions for the string formats that OpenAI's strict mode allows."""

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE, _GROUP = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]{1,4}"


def _units(letters: str) -> str:
    """Amounts of neighbouring units, as RFC 3339's durations have them: 1Y2M, but not 1Y3D."""
    spans = (letters[start:end] for end in range(1, len(letters) + 1) for start in range(end))
    return f"({'|'.join(''.join(f'[0-9]+{unit}' for unit in span) for span in spans)})"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_units('YMD')}(T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(x)}::{_groups(7 - x)}" for x in range(8))]),
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
