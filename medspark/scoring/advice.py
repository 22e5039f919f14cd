"""Format warnings about the events of a model that have too few labels for reliable detection."""

from collections.abc import Iterator

from medspark.workspace.models import ModelRecord

_MAX_NAMED_EVENTS = 5


def format_advice_notes(model: ModelRecord) -> Iterator[str]:
    """Yield one warning that names the events whose `detected` is unreliable, if there are any."""
    events = [repr(event) for event, forecast in model.forecasts_by_event.items() if forecast["advice"]]
    if events:
        names = ", ".join(events[:_MAX_NAMED_EVENTS])
        suffix = f" and {len(events) - _MAX_NAMED_EVENTS} more" if len(events) > _MAX_NAMED_EVENTS else ""
        yield f"Detections are not reliable yet for {names}{suffix}. `medspark status` lists the missing labels."


def format_event_advice(model: ModelRecord, event: str) -> str | None:
    """Return a warning with the labels that `event` lacks, or None if it lacks none."""
    forecast = model.forecasts_by_event.get(event)
    advice = forecast["advice"] if forecast else None
    return advice and f"Detections are not reliable yet for {event!r}. {advice}"
