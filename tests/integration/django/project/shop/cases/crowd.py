"""Needs small pools, so it is not among the usual cases."""

from functools import partial
from unittest import mock

from participant_sdk.integrations.django import atomic
from shop.cases.base import Case, in_thread, names
from shop.models import Item


@mock.patch("participant_sdk.sql._resource.waits._POOL_STALL_S", 600)
class Crowd(Case):
    def test_both_directions_drain(self):
        def add(number):
            with atomic(timeout=30):
                for alias in ("default", "billing")[:: (-1) ** number]:
                    Item.objects.using(alias).create(name=f"item {number}")

        add(0)
        add(1)
        for future in [in_thread(partial(add, number)) for number in range(2, 26)]:
            future.result()
        assert len(names()) == len(names("billing")) == 26
