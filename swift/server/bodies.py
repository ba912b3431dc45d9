"""The JSON bodies of requests. Validation stops at the first error in a container, since each takes about 1 KB."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import Base64Bytes, BaseModel, FailFast, Field, model_validator

MAX_REQUESTS = 65_536  # completions, or sequences to score, in one call
T = TypeVar("T")
FailFastList = Annotated[list[T], FailFast()]
Tokens = Annotated[FailFastList[Annotated[int, Field(ge=0)]], Field(min_length=1)]
Key = Annotated[str, Field(min_length=1, max_length=256)]
Keys = Annotated[FailFastList[Key], Field(max_length=MAX_REQUESTS)]
Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ClosedModel(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def reject_unknown_field(cls, values: Any) -> Any:
        """pydantic's extra="forbid" would build an error for each unknown field."""
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"unknown field {name[:64]!r}")
        return values


class Completion(BaseModel):
    prompt: int = Field(ge=0)  # an index into `prompts`
    max_new_tokens: int = Field(ge=1, le=2**20)
    seed: int = Field(ge=0, lt=2**64)


class Images(ClosedModel):
    token_ids: Tokens
    files: FailFastList[Base64Bytes] = Field(min_length=1)
    max_pixels: int | None = Field(None, ge=1)
    size: FailFastList[tuple[Literal["shortest_edge", "longest_edge"], Annotated[int, Field(ge=1, le=2**28)]]] = []


class GenerateBody(ClosedModel):
    prompts: FailFastList[Tokens]
    images: Annotated[dict[int, Images], FailFast()] = {}  # by index into `prompts`; only that entry's length is used
    requests: FailFastList[Completion] = Field(min_length=1, max_length=MAX_REQUESTS)
    temperature: Temperature = 1.0
    top_k: int = Field(-1, ge=-1, lt=2**31)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: Temperature = 1.0
    stop_ids: FailFastList[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=128)
    stop_words: FailFastList[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=128)
    regex: str | None = Field(None, max_length=65_536)


class AdvanceBody(GenerateBody):
    requests: FailFastList[Completion] = Field(max_length=MAX_REQUESTS)
    keys: Keys  # one for each of `requests`; a key that the server holds marks a retry
    awaited: Keys  # of the client's earlier requests that it has no result for
    acknowledged: Keys = Field(default_factory=list)  # of results that the client has, which the server may drop


class Scored(BaseModel):
    token_ids: Tokens
    start: int = Field(ge=1)


class ScoreBody(ClosedModel):
    requests: FailFastList[Scored] = Field(min_length=1, max_length=MAX_REQUESTS)
    top_k: int = Field(0, ge=0)
    temperature: Temperature = 1.0


class DetokenizeBody(BaseModel):
    tokens: Tokens
