"""Collapse many error messages that have the same cause into one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

_MAX_MESSAGES_PER_CAUSE = 10
# Quoted names, file names and numbers vary between the messages of one cause. Image sizes, such
# as 600×400, are not matched, because different sizes need different fixes.
_VARIABLE_TEXT_PATTERN = re.compile(
    r"""'[^']*'|"[^"]*"|(?<!\S)\S*[/\\.]\w\S*|(?<![×\d])\d+(?![×\d])"""
)


def summarize_messages(messages: Sequence[str]) -> list[str]:
    """Group "file: cause" messages by cause. Reduce a large group to its first one and a count."""
    messages_by_cause = defaultdict(list)
    for message in messages:
        cause = _VARIABLE_TEXT_PATTERN.sub("", message.partition(": ")[2])
        messages_by_cause[cause].append(message)
    summary = []
    for group in messages_by_cause.values():
        if len(group) > _MAX_MESSAGES_PER_CAUSE:
            summary.append(f"{group[0]} (and {len(group) - 1} more like it)")
        else:
            summary += group
    return summary
