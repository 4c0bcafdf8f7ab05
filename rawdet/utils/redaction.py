"""Removal of credentials from text that is written to a report."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Sequence

REDACTED = "REDACTED"

# The end of a key's name, so that KEYPOINT_ON and num_tokens are not secrets.
_SECRET_KEY = (
    r"(?i:token|secret|passw(?:or)?d|passphrase|credentials?|auth(?:orization)?"
    r"|(?:api|access|secret|private|account|license)[_-]?key)"
)
# A character of a value, which ends where the next pair of a front-end specification starts.
_VALUE_CHARACTER = r"(?:(?!,[A-Za-z_][\w.]*=)\S)"

# `Path` reduces "://" to ":/".
_USER_INFORMATION = re.compile(r"(\w\w://?)(?:[^/\s:@]*:\S*|[^/\s]+)@")
_SCHEMELESS_USER_INFORMATION = re.compile(r"(?<![^\s=])[^\s/:@=]+:(?!\\)[^\s/]+@")
_URL_QUERY = re.compile(rf"(\w\w:/[^\s?#]*[?#])({_VALUE_CHARACTER}+)")
_SECRET_ASSIGNMENT = re.compile(
    rf"""({_SECRET_KEY}(?:\s*=|['"]\s*:)\s*)('[^']*'|"[^"]*"|{_VALUE_CHARACTER}+)"""
)
_ACCESS_TOKEN = re.compile(
    r"(?:hf|gh[opsur])_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[A-Za-z0-9_-]{20,}"
)


def redact_credentials(text: str) -> str:
    """Replace the credentials in `text` with `REDACTED`.

    These are a URL's user information and query values, the value of a KEY=VALUE pair whose key
    names a secret, and the access tokens of Hugging Face, GitHub and GitLab.
    """
    text = _USER_INFORMATION.sub(rf"\1{REDACTED}@", text)
    text = _SCHEMELESS_USER_INFORMATION.sub(f"{REDACTED}@", text)
    text = _SECRET_ASSIGNMENT.sub(rf"\1{REDACTED}", text)
    text = _URL_QUERY.sub(lambda match: match[1] + _redact_query(match[2]), text)
    return _ACCESS_TOKEN.sub(REDACTED, text)


def _redact_query(query: str) -> str:
    parameters = []
    for parameter in query.split("&"):
        name, _, value = parameter.partition("=")
        if value in ("True", "False"):  # as in Detectron2's matching_heuristics=True
            parameters.append(parameter)
        else:
            parameters.append(f"{name}={REDACTED}" if value.strip("=") else REDACTED)
    return "&".join(parameters)


def redact_distinct_names(names: Sequence[str]) -> list[str]:
    """Apply `redact_credentials` to each name, and number those that this makes equal."""
    redacted_names = [redact_credentials(name) for name in names]
    return [
        f"{redacted} ({index + 1})"
        if redacted != name and redacted_names.count(redacted) > 1
        else redacted
        for index, (name, redacted) in enumerate(zip(names, redacted_names, strict=True))
    ]


def format_redacted_command(arguments: Sequence[str]) -> str:
    """Return a POSIX shell command for `arguments`, without credentials.

    In addition to `redact_credentials`, the value that follows an option or a config key that
    names a secret is replaced.
    """
    secret_option = re.compile(rf"(?:--[\w-]*|[A-Z][A-Z_]*\.[\w.]*){_SECRET_KEY}")
    return shlex.join(
        REDACTED if secret_option.fullmatch(previous) else redact_credentials(argument)
        for previous, argument in itertools.pairwise(["", *arguments])
    )
