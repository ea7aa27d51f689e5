"""Another package's engine, combined with txcoord's as the manual says."""

from django.db.backends.postgresql import base as other

from participant_sdk.integrations.django.postgresql import base as txcoord


class Other(other.DatabaseWrapper):
    display_name = "Other"


class DatabaseWrapper(txcoord.DatabaseWrapper, Other):
    pass
