"""The parts of a core, for tests that look inside it."""


class Insides:
    """Has the core's parts, its `operator`, and the facade's own names."""

    def __init__(self, core):
        vars(self).update(vars(core._parts), parts=core._parts, facade=core)
        self.operator = core._commands.operator

    def __getattr__(self, name):
        return getattr(self.facade, name)
