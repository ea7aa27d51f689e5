"""Who the participants are, which store holds each name, and what the log means for a branch."""
