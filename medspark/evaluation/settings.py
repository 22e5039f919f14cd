"""Settings of the report."""

from pydantic import Field

from medspark.core.settings_base import SettingsModel


class ReportSettings(SettingsModel):
    cases: int = Field(3, ge=0, le=20, description="Hits, misses and false alarms to show for each event, with sound.")
    events: int = Field(30, ge=1, description="The most events that get curves and cases; the tables have them all.")
