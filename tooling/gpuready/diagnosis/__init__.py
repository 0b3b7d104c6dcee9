"""Why a run failed, from its log, and `watch`, which keeps that log."""
