"""Label-free scores for the tests of `rawdet adapt`."""

from math import nan

from rawdet.adaptation.pseudo_label_evaluation import PseudoLabelMetrics
from rawdet.evaluation.average_precision import Estimate


def make_metrics(dark_ap_gain, daylight_ap, label_count=100):
    values = (50.0, 50.0 + dark_ap_gain, dark_ap_gain, daylight_ap)
    return PseudoLabelMetrics(label_count, *(Estimate(value, nan, nan) for value in values))
