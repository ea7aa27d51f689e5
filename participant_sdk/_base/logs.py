"""The SDK's one logger."""

import logging

logger = logging.getLogger("participant_sdk")
