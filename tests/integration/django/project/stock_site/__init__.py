"""For a project that `startproject` has made."""
