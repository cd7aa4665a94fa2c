"""The exceptions whose messages are shown to the user."""

from pathlib import Path


class UserError(Exception):
    """An error that the user can fix. The message names the file, column or rule, and the remedy, never a patient."""


class DamagedFileError(UserError):
    """A stored file is missing, cannot be parsed, or does not match its checksum."""

    def __init__(
        self, path: Path, remedy: str = "Restore it, or delete it and repeat the command that wrote it."
    ) -> None:
        super().__init__(path, remedy)
        self.path = path
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.path} is missing or damaged. {self.remedy}"
