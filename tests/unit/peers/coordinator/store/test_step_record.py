from contextlib import closing

from swarmpulse.peers.coordinator.store import step_record
from swarmpulse.peers.coordinator.store.database import Database


def test_the_oldest_steps_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(step_record, "MAX_BYTES", 1000)
    with closing(Database(tmp_path)) as database:
        record = step_record.StepRecord(database)
        assert list(record.steps()) == []
        for step in range(30):
            record.add([step_record.StepEntry(step, str(step), bytes(90), bytes(10))])
        assert [step for step in range(30) if record.holds(str(step))] == list(range(20, 30))
