"""What `txcoord recover` did, or would do."""

from msgspec import Struct


class Outcome(Struct):
    """One participant of the database. The lists hold transaction ids."""

    name: str
    # Why nothing of its was touched.
    objection: str = ""
    committed: list[str] = []
    rolled_back: list[str] = []
    # These stay prepared.
    undecided: list[str] = []
    in_doubt: list[str] = []
    held: list[str] = []
    # These did not follow the decision.
    heuristic: list[str] = []
    markers_deleted: int = 0
    markers_kept: int = 0


class Report(Struct):
    dry_run: bool
    participants: list[Outcome]
    # Branches in this database that carry the identity of none of its participants.
    unclaimed: list[str]

    @property
    def needs_attention(self) -> bool:
        return bool(self.unclaimed) or any(
            p.objection or p.undecided or p.in_doubt or p.held or p.heuristic
            for p in self.participants
        )


def show(report: Report) -> list[str]:
    lines = [] if report.participants else ["No participant has used this database."]
    for outcome in report.participants:
        lines += _show_outcome(outcome, report.dry_run)
    if report.unclaimed:
        lines.append(
            "These belong to no participant here, and were left. Check the URL's role and "
            "search_path, and that txcoord_stores is intact:"
        )
        lines += [f"  {gid}" for gid in report.unclaimed]
    if report.dry_run:
        lines.append("This was a dry run, and changed nothing.")
    return lines


def _show_outcome(outcome: Outcome, dry_run: bool) -> list[str]:
    title = f'Participant "{outcome.name}"'
    if outcome.objection:
        return [
            f"{title} was left as it is: {outcome.objection}.",
            "  Check --address and the URL. If both are right, start the participant, and it will "
            "print the command that accepts it.",
        ]
    sections = {
        "Would commit" if dry_run else "Committed": outcome.committed,
        "Would roll back" if dry_run else "Rolled back": outcome.rolled_back,
        "Not decided yet. Run this again in a moment": outcome.undecided,
        "In doubt, as the log lacks their history. Run `txcoord resolve ID commit|abort`, "
        "and then this again": outcome.in_doubt,
        "Held by a connection that is still open. End it, and run this again": outcome.held,
        "Finished against the decision. Put the data right, and run `txcoord clear ID`": (
            outcome.heuristic
        ),
    }
    lines = []
    for heading, transaction_ids in sections.items():
        if transaction_ids:
            lines += [f"  {heading}:", *(f"    {t}" for t in transaction_ids)]
    return [f"{title}:", *lines] if lines else [f"{title} has nothing prepared."]
