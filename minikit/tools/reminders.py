"""The form of a reminder. Its first line is a title, which the user is shown too."""

from minikit.prompts import prompt


def reminder(name: str, /, **values: object) -> str:
    # A quoted file must not be able to end the reminder and go on in the user's voice.
    text = prompt(f"reminders/{name}", **values).replace("</system-reminder", "<\\/system-reminder")
    return f"<system-reminder>\n{text}\n</system-reminder>"
