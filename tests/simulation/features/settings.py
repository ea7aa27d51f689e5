"""Settings by seed, so that timeouts, limits, pruning and cache misses come within seconds."""

from tests.simulation.feature import Feature


class VariedSettings(Feature):
    def configure(self):
        world, choice = self.world, self.world.random.choice
        self.cluster.settings.update(
            transaction_timeout_s=round(world.spread(0.2, 2), 3),
            prepare_timeout_s=round(world.spread(0.05, 3), 3),
            ping_interval_s=choice((1, 5, 60)),
            confirmation_retry_delay_s=choice((0.1, 1, 30)),
            confirmation_retry_limit=choice((1, 3)),
            retention_s=choice((0.01, 0.5, 3600, 3600)),
            max_open=4 if world.chance(0.05) else 10_000,
            max_open_per_participant=3 if world.chance(0.05) else 5_000,
        )
        self.cluster.store_settings.update(
            lock_timeout=round(world.spread(0.03, 8), 3),
            lock_acquire_timeout=round(world.spread(0.03, 10), 3),
            max_lock_group_size=choice((1, 2, 20)),
            cache_bytes=choice((1, 1000, 48 << 20)),
        )
