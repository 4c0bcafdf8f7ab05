"""Credentials are removed from command lines, and nothing else is."""

import shlex

import pytest

from rawdet.utils.redaction import format_redacted_command, redact_distinct_names

TOKEN = "hf_" + "a1" * 17


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("https://me:s3cret@example.com/w.pth", "https://REDACTED@example.com/w.pth"),
        ("https://me:s3/c@ret@example.com/w.pth", "https://REDACTED@example.com/w.pth"),
        ("https:/s3cret@example.com/w.pth", "https:/REDACTED@example.com/w.pth"),
        ("--ray me:s3cret@example.com:6379", "--ray REDACTED@example.com:6379"),
        ("--ray=me:s3cret@example.com:6379", "--ray=REDACTED@example.com:6379"),
        ("s3://b/w?sig=s3,cret&token=s3&s3cret==", "s3://b/w?sig=REDACTED&token=REDACTED"),
        ("s3://b/w?a=1&s3cret==", "s3://b/w?a=REDACTED&REDACTED"),
        ("s3://b/w#s3cret", "s3://b/w#REDACTED"),
        ("erf,MODEL.WEIGHTS=s3://b/w?s=s3,SEED=1", "erf,MODEL.WEIGHTS=s3://b/w?s=REDACTED,SEED=1"),
        ("mine,api_key='s3,cret',gain=2", "mine,api_key=REDACTED,gain=2"),
        ("MODEL.OPTIONS.token s3cret SEED 1", "MODEL.OPTIONS.token REDACTED SEED 1"),
        ("MODEL.OPTIONS {'token':'s3cret'}", "MODEL.OPTIONS {'token':REDACTED}"),
        (f"https://example.com/{TOKEN}/w.pth", "https://example.com/REDACTED/w.pth"),
    ],
)
def test_format_redacted_command_removes_credentials(command, expected):
    assert shlex.split(format_redacted_command(command.split())) == expected.split()


def test_format_redacted_command_keeps_other_arguments():
    arguments = ["hf://owner/name@main", "a b/it's@2x?.json", "", "MODEL.KEYPOINT_ON", "True"]
    arguments += ["mine,num_tokens=4", "--classes", "token", "car", "localhost:6379", r"C:\a@b"]
    arguments += ["detectron2://R-50.pkl?matching_heuristics=True"]
    assert shlex.split(format_redacted_command(arguments)) == arguments


def test_redact_distinct_names_keeps_names_distinct():
    names = redact_distinct_names(["a,token=1", "b", "a,token=2"])
    assert names == ["a,token=REDACTED (1)", "b", "a,token=REDACTED (3)"]
