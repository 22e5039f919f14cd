"""Format times for display."""


def format_timestamp(seconds: float) -> str:
    """Return `seconds`, rounded down, as M:SS or H:MM:SS, such as 52:33 or 1:02:07."""
    minutes, remaining_seconds = divmod(int(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{remaining_seconds:02}"
        if minutes >= 60
        else f"{minutes}:{remaining_seconds:02}"
    )
