"""A request to OpenAI's chat completions API, as a task's sample and the settings of `generation`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from framework.config.tree import dotted
from framework.contracts import ColumnKind

_MOST_NEW_TOKENS = 8192  # The cache for an answer is set aside before its first token.
_MOST_ITEMS = 10_000  # Messages in a request, and parts in a message.
_COLDEST = 1e-5  # Scores that are divided by less may overflow, and the likeliest token is drawn anyway.
_NO_EFFECT_ON_THE_TEXT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# Parameters that are not supported, with the values at which they ask for nothing. Many clients always send those.
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs")},
    **{name: [[]] for name in ("tools", "functions")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


class BadParameter(HTTPException):
    def __init__(self, name: str, problem: str, status: int = 400) -> None:
        super().__init__(status, f"{name:.100}: {problem}")
        self.name = name[:100]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _ImageUrl(_Strict):
    url: str


class _Part(_Strict):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _ImageUrl | None = None


class _Message(_Strict):
    """Other keys are dropped, since a client may send back all that an earlier answer held."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], Field(max_length=_MOST_ITEMS)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class ChatRequest(_Strict):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=_MOST_ITEMS)]
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=16)] = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def samples(self) -> bool:
        """Whether the request itself asks for random draws."""
        return not self._is_greedy and (self.temperature is not None or self.top_p is not None)

    @property
    def _is_greedy(self) -> bool:
        return any(value is not None and value < _COLDEST for value in (self.temperature, self.top_p))

    def generation(self, served: Mapping[str, Any]) -> dict[str, Any]:
        """Return what the request changes in the server's settings."""
        changes: dict[str, Any] = {"do_sample": False} if self._is_greedy else {}
        if self.samples:
            changes = {"do_sample": True} | self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        if self.seed is not None and changes.get("do_sample", served["do_sample"]):
            changes["seed"] = self.seed % 2**64
        if count := self.max_completion_tokens or self.max_tokens:
            name = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
            if self.max_tokens not in (None, count):
                raise BadParameter("max_tokens", "differs from max_completion_tokens. Give only one of them.")
            if count > (most := max(_MOST_NEW_TOKENS, served["max_new_tokens"])):
                raise BadParameter(name, f"may be at most {most:,}, unless the server sets generation.max_new_tokens.")
            changes["max_new_tokens"] = count
            if (served["min_new_tokens"] or 0) > count:
                changes["min_new_tokens"] = count
        return changes

    def inputs(self, kinds: Mapping[str, ColumnKind]) -> dict[str, Any]:
        """Return the sample as /predict would be sent it, for a task with these columns."""
        images: list[str] = []
        turns = [_turn(message, f"messages.{number}", images) for number, message in enumerate(self.messages)]
        if "messages" in kinds:
            sample: dict[str, Any] = {"messages": turns}
        elif [turn["role"] for turn in turns] == ["user"]:
            sample = {"text": "".join(part.text or "" for part in self.messages[0].content or ())}
        else:
            raise BadParameter("messages", "the model reads one text and no conversation. Send one turn of the user.")
        if not images:
            return sample
        if "images" in kinds:
            return sample | {"images": images}
        if "image" not in kinds or len(images) > 1:
            raise BadParameter("messages", f"the model reads {'one image' if 'image' in kinds else 'no images'}.")
        return sample | {"image": images[0]}


def read_chat(given: Any) -> ChatRequest:
    """A parameter that is null counts as left out."""
    if not isinstance(given, dict):
        raise HTTPException(400, "The request must be a JSON object, with messages.")
    given = {name: value for name, value in given.items() if value is not None and name not in _NO_EFFECT_ON_THE_TEXT}
    for name, value in given.items():
        if name not in ChatRequest.model_fields and value not in _NEUTRAL.get(name, ()):
            raise BadParameter(name, "this server does not support it. Leave it out.")
    try:
        return ChatRequest.model_validate(given)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        problem = "Input should be a JSON object" if first["type"] == "model_type" else first["msg"]
        raise BadParameter(dotted(first["loc"]), f"{problem}.") from None


def _turn(message: _Message, place: str, images: list[str]) -> dict[str, Any]:
    """Each image moves to `images`, and leaves a part that names nothing which a task could open."""
    parts: list[dict[str, str]] = []
    for number, part in enumerate(message.content or ()):
        if part.type == "text" and part.text is not None:
            parts.append({"type": "text", "text": part.text})
        elif part.type == "image_url" and part.image_url and part.image_url.url.startswith("data:"):
            images.append(part.image_url.url)
            parts.append({"type": "image"})
        else:
            problem = "must hold a text, or an image as a data URL in base64. No path or other URL is opened."
            raise BadParameter(f"{place}.content.{number}", problem)
    turn = message.model_dump(exclude={"content"}, exclude_none=True)
    if parts and all("text" in part for part in parts):
        return turn | {"content": "".join(part["text"] for part in parts)}
    return turn | {"content": parts or None}
