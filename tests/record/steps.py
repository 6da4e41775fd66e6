"""Made-up steps, and ways to write them to a record and to read them back."""

from shardsync._record.format import Step, encode
from shardsync._record.reader import RecordReader
from shardsync._record.summary import Summary


def step(number, ranks=2, **fields):
    """A healthy step, apart from `fields`."""
    by_rank = [2.0] * ranks, [0.5] * ranks, [0.125] * ranks
    return Step(number, 1.8e9 + number, "a", 1.5, 6.0, 2.0, 3.0, *by_rank, [])._replace(**fields)


def lines(*numbers, **fields):
    """The bytes of a record with a step for each of `numbers`."""
    return b"".join(encode(step(number, **fields)) for number in numbers)


def saved(folder, content):
    """The path of a new record. `content` is its bytes, or its steps."""
    path = folder / "record.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else b"".join(map(encode, content)))
    return path


def read(path):
    """The numbers of the steps in a record, and how many damaged lines it has."""
    reader = RecordReader(str(path))
    return [number for batch in reader for number in batch.step.tolist()], reader.damaged


def summarise(path):
    summary = Summary()
    for batch in RecordReader(str(path)):
        summary.add(batch)
    return summary
