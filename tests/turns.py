"""A plugin for the tests of several turns, which every engine's tests share."""

from itertools import pairwise
from pathlib import Path

import tiny

from swift.callbacks import TrainerCallback, callbacks_map
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns

# As Qwen's and DeepSeek's do, it opens the thinking in the prompt, and drops it from earlier turns.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] | trim if m.role == 'assistant' and '</think>' in m.content else m.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
FLAGS = {"multi_turn_scheduler": "insist", "max_turns": 3, "callbacks": "exact", "max_completion_length": 50}


def save_thinker(folder, **options):
    tokenizer = tiny.tokenizer(end_of_thought="</think>")
    tokenizer.chat_template = FORGETFUL
    tokenizer.save_pretrained(folder)
    tiny.model(vocab_size=len(tokenizer), tie_word_embeddings=False, **options).save_pretrained(folder)
    return str(folder)


class Insist(MultiTurnScheduler):
    """Goes on even after a reply that was cut off."""

    def check_finished(self, infer_request, response_choice, current_turn):
        return False

    def step(self, infer_request, response_choice, current_turn):
        infer_request.messages.append({"role": "user", "content": f"Again, {current_turn}."})
        return {"infer_request": infer_request, "rollout_infos": {"steps": current_turn}}


class Exact(TrainerCallback):
    """Holds what is trained on to what the engine was asked and answered, and notes which hard cases came up."""

    def on_train_begin(self, args, state, control, **kwargs):
        trainer, self.seen, self.asked, self.sampled = self.trainer, set(), {}, {}
        advance, backward = trainer.sampler.advance, trainer.backward

        def record(added, params):
            self.asked |= added
            for key, one in (finished := advance(added, params)).items():
                self.sampled.setdefault(key.partition("#")[0], []).append((list(self.asked[key].prompt_ids), one))
            return finished

        def check(samples):
            for sample in samples:
                if turns := self.sampled.pop(sample.request_id, None):  # or another process sampled it
                    self.check(sample, turns)
            backward(samples)

        trainer.sampler.advance, trainer.backward = record, check

    def check(self, sample, turns):
        template = self.trainer.template
        expected = [prompt + one.token_ids[:end] for prompt, one in turns for end in range(1, len(one.token_ids) + 1)]
        trained = [one.encoded["input_ids"][: place + 1] for one in sample.sequences for place in one.trained_positions]
        assert trained == expected and len(turns) == sample.rollout_infos["num_turns"] == 3
        replies = [end for end, message in enumerate(sample.messages) if message["role"] == "assistant"]
        for end, (prompt, _) in zip(replies, turns, strict=True):
            assert template.decode(prompt) == template.render_prompt({"messages": sample.messages[:end]})
        for (_, one), (following, _) in pairwise(turns):
            said = one.token_ids[: -1 if one.finish_reason == "stop" else None]
            self.seen |= {one.finish_reason} | {
                "non-canonical" for _ in [0] if template.tokenize(template.decode(said)) != said
            }
            if "</think>" not in template.decode(said) and not set(said) & template.stop_ids:
                assert str(said)[1:-1] in str(following)
        self.seen |= {"branch" for _ in sample.branches}

    def on_train_end(self, args, state, control, **kwargs):
        assert self.seen == {"length", "stop", "non-canonical", "branch"}, self.seen
        Path(args.output_dir, "exact").touch()


multi_turns["insist"] = Insist
callbacks_map["exact"] = Exact
