"""Records from JSON, in the shapes that people and their tools give it."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.layout import Layout, Records
from framework.data.formats.lines import bounded_lines

NOT_JSON = Kind("Malformed JSON", "A .jsonl file holds one object a line, and a .json file one list of objects.")

# Numbers with a fraction stay text, so that an id or a label such as 1.10 stays as it was written.
_DECODER = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None)


def json_lines(lines: Iterable[str], origin: Origin, problems: Problems) -> Records:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:  # Each of several files that were joined may have begun with a BOM.
                yield from _objects([(number, _DECODER.decode(line.removeprefix("\ufeff")))], origin, problems)
            except (ValueError, RecursionError) as error:
                problems.add(NOT_JSON, origin.at(number), f"it is not JSON: {getattr(error, 'msg', error)}")


def json_records(text: str, layout: Layout, problems: Problems) -> Records:
    try:
        content = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":
            yield from json_lines(bounded_lines(io.StringIO(text)), layout.origin, problems)
        else:
            place = layout.origin.at(getattr(error, "lineno", None))
            problems.add(NOT_JSON, place, f"it is not JSON: {getattr(error, 'msg', error)}")
        return
    del text
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        problems.add(NOT_JSON, layout.origin.name, "it is in COCO's layout, whose captions dataset=coco_captions reads")
    elif (records := _records_in(content)) is None:
        problems.add(NOT_JSON, layout.origin.name, "it must hold one list, with an object for each sample")
    else:
        layout.origin = Origin(layout.origin.name, "record")
        yield from _objects(enumerate(records, 1), layout.origin, problems)


def _records_in(content: Any) -> Iterable[Any] | None:
    """A list, by itself or in an object; or one of the layouts of pandas' to_json and to_dict."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else None
    values = list(content.values())
    lists = [value for value in values if isinstance(value, list)]
    if _has_sentences(content.get("images")):
        return _sentences(content["images"])
    if len(lists) == 1:
        return lists[0]
    if _all_are(list, [content.get("columns"), content.get("data")]) and _all_are(list, content["data"]):
        return (dict(zip(map(str, content["columns"]), row, strict=False)) for row in content["data"])
    if _all_are(list, values) and len(set(map(len, values))) == 1 and not any(_all_are(dict, own) for own in values):
        return (dict(zip(content, row, strict=True)) for row in zip(*values, strict=True))
    if not _all_are(dict, values):
        return None
    are_alike = not all(map(str.isdigit, content)) and all(own.keys() == values[0].keys() for own in values)
    if are_alike and (len(values[0]) > len(values) or all(map(str.isdigit, values[0]))):
        return ({name: column[row] for name, column in content.items()} for row in values[0])
    return ({"id": name} | record for name, record in content.items())


def _all_are(kind: type, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _has_sentences(images: Any) -> bool:
    def fits(image: dict[str, Any]) -> bool:
        return "filename" in image and isinstance(image.get("sentences"), list) and _all_are(dict, image["sentences"])

    return isinstance(images, list) and _all_are(dict, images) and all(map(fits, images))


def _sentences(images: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Karpathy's splits of COCO and Flickr, where `restval` is trained on."""
    for image in images:
        path = "/".join(str(image[part]) for part in ("filepath", "filename") if image.get(part))
        split = "train" if image.get("split") == "restval" else image.get("split")
        for sentence in image["sentences"]:
            yield {"id": sentence.get("sentid"), "image": path, "text": sentence.get("raw"), "split": split}


def _objects(values: Iterable[tuple[int, Any]], origin: Origin, problems: Problems) -> Records:
    for number, value in values:
        if isinstance(value, dict):
            yield number, value
        elif isinstance(value, list) and list(map(type, value)) == [str, dict]:  # An example for spaCy.
            yield number, {"text": value[0]} | value[1]
        else:
            problems.add(NOT_JSON, origin.at(number), f"it is not an object: {value!r:.60}")
