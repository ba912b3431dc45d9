"""The report: its signs of trouble, what it reads, and the page in a real browser with no network."""

import json
import random
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import tiny
from playwright.sync_api import sync_playwright

from swift.report import completions, find_run, page, write_report
from swift.report.runs import Run, read_run
from swift.report.signs import find_signs
from swift.report.summaries import charts, costs, differing_flags
from swift.utils.errors import UserError

STEPS = 20
HOSTILE = '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"><b>bold</b> &amp; <!-- $data'
ESCAPES, ESCAPES_SHOWN = "\x1b[2J\x07\r\x00\u202e\ud800", r"\x1b[2J\x07\x0d\x00\u202e\ud800"


def ramp(first, last):
    return [first + (last - first) * step / (STEPS - 1) for step in range(STEPS)]


HEALTHY = {
    "reward": ramp(0.2, 0.7),
    "reward_std": 0.3,
    "rewards/accuracy/mean": ramp(0.2, 0.7),
    "rewards/accuracy/unscored": 0.0,
    "kl": ramp(0, 0.05),
    "entropy/sampled": ramp(1.0, 0.6),
    "completions/mean_length": ramp(100, 140),
    "completions/clipped_ratio": ramp(0.7, 0.0),
    "grad_norm": 0.5,
    "loss": 0.0,
    "frac_reward_zero_std": 0.3,
    "sampler_gap/mean": 0.04,
    "staleness": 0,
    "reward_length_correlation": -0.4,
    "seconds/sampling": 3,
    "seconds/update": 1,
    "tokens/computed": 250,
    "tokens/unshared": 1000,
}


def lines_of(metrics):
    columns = {name: own if isinstance(own, list) else [own] * STEPS for name, own in metrics.items()}
    return [{"step": at + 1} | {name: own[at] for name, own in columns.items()} for at in range(STEPS)]


def run_of(metrics, **flags):
    return Run(flags, {name: {line["step"]: line[name] for line in lines_of(metrics)} for name in metrics})


def logged(step, prompts=("Who?", "Where?"), **columns):
    """A line of completions.jsonl, with three completions of each prompt."""
    records = [
        {"step": str(step), "prompt_id": group, "prompt": prompt, "completion": f"{word} of {step}.{group}"}
        | {"total_reward": reward, "advantages": reward - 0.5}
        for group, prompt in enumerate(prompts)
        for word, reward in [("middling", 0.5), ("worst", 0.0), ("best", 1.0)]
    ]
    line = {name: [record[name] for record in records] for name in records[0]} | columns
    return {name: values for name, values in line.items() if values is not None}


def write_run(folder, lines=None, completion_lines=None, **flags):
    folder.mkdir(parents=True)
    (folder / "args.json").write_text(json.dumps({"output_dir": str(folder)} | flags))
    for name, own in [("logging", lines_of(HEALTHY) if lines is None else lines), ("completions", completion_lines)]:
        if own is not None:
            texts = [line if isinstance(line, str) else json.dumps(line) + "\n" for line in own]
            (folder / f"{name}.jsonl").write_text("".join(texts))
    return folder


def seen(run):
    return {title: sign for title, sign in find_signs(run).items() if sign}


STALLED = {"reward": 0.1}
TROUBLES = [
    ("Constant groups", STALLED | {"frac_reward_zero_std": 0.9}, "90%"),
    ("Constant groups", {"reward": [0.1] * 5 + [0.9] * 10 + [0.6] * 5, "frac_reward_zero_std": 0.9}, "is 0.6"),
    ("Constant groups", {"reward": 100.3, "frac_reward_zero_std": 0.9}, "is 100.3."),
    ("A non-finite loss or gradient", {"loss": [0.0] * 2 + [None] * 18}, "18 of 20 log lines, first at step 3"),
    ("A non-finite loss or gradient", {"loss": None, "grad_norm": None}, "grad_norm is NaN or infinite in 20"),
    ("A collapsing reward", {"reward": [0.1] * 5 + [0.9] * 10 + [0.4] * 5}, "to 0.4"),
    ("A collapsing reward", {"reward": ramp(100.9, 100.1)}, "from 100.84 to 100.16"),
    ("An exploding KL", STALLED | {"kl": [0.0] + [40.0] * 19}, "from 0 to 40"),
    ("A reward that returns None", {"rewards/format/unscored": 1.0}, "format returned None for 100%"),
    ("A reward that returns None", {"rewards/accuracy/unscored": [0] * 10 + [0.9] * 10}, "for 90%"),
    (
        "A reward that returns None",
        {"reward": None, "rewards/accuracy/unscored": 1.0, "frac_reward_zero_std": 1.0},
        "accuracy returned None",
    ),
    ("Most completions cut off", {"completions/clipped_ratio": 0.75}, "75%"),
    ("Collapsing entropy", STALLED | {"entropy/sampled": [1.2] * 10 + [0.05] * 10}, "from 1.2 to 0.05"),
    ("Collapsing entropy", STALLED | {"entropy/mean": [2.0] * 10 + [0.1] * 10}, "from 2 to 0.1"),
    ("A drifting sampler", {"sampler_gap/mean": 0.3}, "by 0.3"),
    ("A drifting sampler", {"sampler_gap/mean": 0.3, "staleness": 3.5}, "3.5 steps old"),
    ("A reward that only follows length", {"reward_length_correlation": 0.95}, "longer"),
    ("A reward that only follows length", {"reward_length_correlation": -0.95}, "shorter"),
]


@pytest.mark.parametrize(("title", "metrics", "words"), TROUBLES)
def test_each_trouble_shows_its_own_sign_and_names_real_flags(title, metrics, words):
    from swift import RLHFArguments

    signs = seen(run_of(HEALTHY | metrics))
    assert list(signs) == [title]
    assert words in signs[title].seen and not signs[title].may_be_solved
    named = set(re.findall(r"--(\w+)", signs[title].advice))
    assert named and named <= {field.name for field in fields(RLHFArguments)}


@pytest.mark.parametrize(
    "metrics",
    [
        {},
        {"entropy/sampled": 0.05},
        {"entropy/sampled": ramp(8, 0.5)},
        {"staleness": 4},
        {"reward_length_correlation": [None] * 10 + [0.1] * 7 + [1.0] * 3},
        {"frac_reward_zero_std": [0.1] * 19 + [1.0]},
        {"grad_norm": [None] * 2 + [0.5] * 15 + [None, 0.5, 0.5]},
        {"kl": [0.01] * 19 + [500.0]},
        {"rewards/accuracy/unscored": 0.75, "rewards/code/unscored": 0.25},
    ],
    ids=str,
)
def test_a_healthy_run_passes_all_checks(metrics):
    assert list(find_signs(run_of(HEALTHY | metrics)).values()) == [None] * 9


def test_symptoms_of_a_divergence_refer_to_their_cause():
    divergence = {"reward": ramp(0.2, 0.7)[::2] + [0.0] * 10, "kl": [0.01] * 10 + [30.0] * 10}
    signs = seen(run_of(HEALTHY | divergence | {"frac_reward_zero_std": 1.0, "completions/clipped_ratio": 1.0}))
    assert list(signs) == ["A collapsing reward", "An exploding KL", "Constant groups", "Most completions cut off"]
    for title in ["Constant groups", "Most completions cut off"]:
        assert "A collapsing reward" in signs[title].advice and "--" not in signs[title].advice


def test_reward_noise_is_not_a_collapse_but_a_late_drop_is():
    generator = random.Random(0)
    for line_count in [6, 10, 30, 1000] * 10:
        rewards = {step: generator.gauss(0.6, 0.1) for step in range(line_count)}
        assert not seen(Run({}, {"reward": rewards}))
    assert list(seen(Run({}, {"reward": rewards | dict.fromkeys(range(1000, 1008), 0.0)}))) == ["A collapsing reward"]


def test_the_kl_limit_is_per_token():
    assert not seen(run_of(HEALTHY | {"kl": ramp(0, 8)}, kl_in_reward=True))


def test_a_finite_loss_can_diverge_except_in_grpo():
    losses = {"loss": [2.0] + [300.0] * 19}
    assert "from 2 to 300" in seen(run_of(losses))["A diverging loss"].seen
    assert not seen(run_of(HEALTHY | losses)) and not seen(run_of({"loss": [0.3] + [1.1] * 19}))


@pytest.mark.parametrize("value_count", [1, 2, 4])
def test_the_length_check_needs_five_values(value_count):
    correlations = [None] * (STEPS - value_count) + [1.0] * value_count
    assert "A reward that only follows length" not in find_signs(run_of({"reward_length_correlation": correlations}))


def test_a_solved_task_is_not_an_alarm():
    solved = {"reward": [0.1] * 10 + [1] * 10, "frac_reward_zero_std": ramp(0, 1), "entropy/mean": ramp(1, 0)}
    signs = seen(run_of(HEALTHY | solved))
    assert list(signs) == ["Constant groups", "Collapsing entropy"]
    assert all(sign.may_be_solved and "rose from 0.1 to 1" in sign.seen for sign in signs.values())


def test_fp32_is_allowed_a_smaller_sampler_gap():
    assert list(seen(run_of(HEALTHY, torch_dtype="float32"))) == ["A drifting sampler"]
    assert not seen(run_of(HEALTHY | {"staleness": 1}, torch_dtype="float32"))


def test_a_run_is_found_from_its_output_folder_or_checkpoint(tmp_path):
    older, newest = (write_run(tmp_path / f"v{version}-20270101-120000") for version in (9, 10))
    (older / "checkpoint-5").mkdir()
    (older / "checkpoint-5/args.json").write_text("{}")
    assert [find_run(path) for path in (tmp_path, older, older / "checkpoint-5")] == [newest, older, older]


def test_bad_input_names_the_path(tmp_path):
    run, broken, target = write_run(tmp_path / "run"), write_run(tmp_path / "broken"), tmp_path / "report.html"
    (broken / "args.json").write_text("{")
    for runs, file, message in [
        ([tmp_path / "absent"], target, "absent does not exist"),
        ([run / "args.json"], target, "args.json is not a folder"),
        ([tmp_path], target, "holds no run"),
        ([broken], target, "args.json is not a JSON object"),
        ([], target, "no run to report on"),
        ([run], broken, "Cannot write .*broken"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(runs, file)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "run"]


def test_the_page_is_replaced_whole_and_without_heavy_imports(tmp_path):
    run, target = write_run(tmp_path / "run"), tmp_path / "report.html"
    target.write_text("old")
    code = f"""import pathlib, sys, swift.report
swift.report.write_report([pathlib.Path({str(run)!r})], pathlib.Path({str(target)!r}))
assert not {{"torch", "numpy", "transformers"}} & set(sys.modules)"""
    with target.open() as reader:
        subprocess.run([sys.executable, "-c", code], check=True)
        assert reader.read() == "old"
    assert target.read_text().endswith("</html>\n")


def test_a_resumed_and_killed_run_keeps_its_later_lines(tmp_path):
    first = [{"step": step, "loss": 1.0} for step in range(1, 6)]
    summary = {"global_step": 5, "log_history": first}
    again = [{"step": 3, "loss": 2.0}, {"step": 3, "eval_loss": 3.0}, {"step": 4, "loss": None}, '{"step": 5, "lo']
    texts = [*map(logged, range(1, 6)), logged(3, ["Again?"]), '{"step": ["4"], "pro']
    run = write_run(tmp_path / "run", [*first, summary, *again], texts)
    assert read_run(run).metrics == {"loss": {1: 1, 2: 1, 3: 2, 4: None}, "eval_loss": {3: 3}}
    found = completions.read_completions(run / "completions.jsonl", 10**6)
    assert [(group["step"], group["prompt"]) for group in found["groups"]][3:] == [(2, "Where?"), (3, "Again?")]
    assert (found["total"], found["is_estimate"]) == (15, False)


def test_a_last_line_truncated_at_any_byte_is_skipped(tmp_path):
    run = write_run(tmp_path / "run", [{"step": 1, "loss": 1.0}], [logged(1)])
    contents = {path: path.read_bytes() for path in run.glob("*.jsonl")}
    last_line = '{"step": 2, "rewards/正确/mean": 1}'.encode()
    for length in range(len(last_line)):
        for path, content in contents.items():
            path.write_bytes(content + last_line[:length])
        assert read_run(run).metrics == {"loss": {1: 1}}
        assert completions.read_completions(run / "completions.jsonl", 10**6)["total"] == 6


@pytest.mark.parametrize("bytes_to_read", [5_000, 10_000, 20_000])
def test_a_partial_read_shows_no_abandoned_step(bytes_to_read, tmp_path, monkeypatch):
    attempts = [(step, "Retained?" if step <= 5 else "Abandoned?") for step in range(1, 21)]
    attempts += [(step, "Retained?") for step in range(6, 101)]
    metric_lines = [{"step": step, "loss": 1.0} for step, _ in attempts]
    run = write_run(tmp_path / "run", metric_lines, [logged(step, [prompt]) for step, prompt in attempts])
    monkeypatch.setattr(completions, "BYTES_TO_READ", bytes_to_read)
    write_report([run], tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert ("Retained?" in html, "Abandoned?" in html) == (True, False)


def test_groups_follow_prompt_id_or_else_the_prompt(tmp_path):
    old = logged(2, ["Same?"] * 2, prompt_id=None, total_reward=None, advantages=[None, -1, 1, 0, -2, 2])
    run = write_run(tmp_path / "run", [], [logged(1, ["Same?"] * 2), old])
    groups = completions.read_completions(run / "completions.jsonl", 10**6)["groups"]
    assert [len(group["completions"]) for group in groups] == [3, 3, 6]
    assert [own.get("advantages") for own in groups[2]["completions"]] == [2, 1, 0, -1, -2, None]


@pytest.mark.parametrize("steps", [300, 3000])
def test_a_large_log_costs_the_same_and_gives_whole_groups_from_first_to_last(steps, tmp_path, monkeypatch):
    run, parsed = write_run(tmp_path / "run", [], [*map(logged, range(1, steps + 1)), '{"step": ["']), []
    monkeypatch.setattr(completions, "BYTES_TO_READ", 20_000)
    monkeypatch.setattr(
        completions, "_groups", lambda line, real=completions._groups: parsed.append(line) or real(line)
    )
    found = completions.read_completions(run / "completions.jsonl", 6000)
    shown = [group["step"] for group in found["groups"]]
    assert len(json.dumps(parsed)) < 22_000 and 5000 < len(json.dumps(found["groups"])) < 7000
    assert (shown[0], shown[-1]) == (1, steps) and {(step - 1) * 5 // steps for step in shown} == set(range(5))
    assert {len(group["completions"]) for group in found["groups"]} == {3}
    assert found["is_estimate"] and found["total"] == pytest.approx(6 * steps, rel=0.05)


def test_long_curves_are_thinned_and_keep_the_gradient_spike():
    metrics = {name: dict.fromkeys(range(1, 6001), 1.0) | {777: 11.0} for name in ["grad_norm", "loss"]}
    norm, loss = (chart["curves"][0] for chart in charts([Run({}, metrics)]))
    assert (len(norm["x"]), norm["x"][-1], max(norm["y"]), max(loss["y"])) == (600, 6000, 11, 2)


def test_costs_count_each_line_for_its_steps():
    metrics = {"seconds/update": {110: 1, 120: 2, 123: 3}, "tokens/computed": {120: 7}, "eval_seconds/data": {120: 4}}
    expected = {"seconds": {"update": 39, "evaluation": 4}, "tokens": {"computed": 70}}
    assert costs(Run({"logging_steps": 10}, metrics)) == expected


def test_only_flags_that_differ_are_embedded_and_without_secrets(tmp_path):
    hidden = {
        "teacher_model_server": '[{"url": "http://me:SESAME@teacher/v1?key=SESAME", "api_key": "SESAME"}]',
        "vllm_engine_kwargs": {"hf_token": "SESAME", "headers": {"X": "SESAME"}, "max_num_batched_tokens": 9},
    }
    first = write_run(tmp_path / "a", system="SESAME", beta=0, own_flag="SESAME", **hidden)
    second = write_run(tmp_path / "b", system="SESAME", beta=0.1, **dict.fromkeys(hidden))
    write_report([first, second], tmp_path / "report.html")
    assert "SESAME" not in (tmp_path / "report.html").read_text()
    assert differing_flags([read_run(first), read_run(second)]) == {
        "beta": ["0", "0.1"],
        "teacher_model_server": ['[{"url": "http://***@teacher/v1?***", "api_key": "***"}]', "null"],
        "vllm_engine_kwargs": ['{"hf_token": "***", "headers": {"X": "***"}, "max_num_batched_tokens": 9}', "null"],
    }


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("The report's page is tested in Chromium, and there is no `chromium` on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path, request):
    """Opens the runs' report. The page must ask for no other file and write nothing to the browser's console."""
    tab = browser.new_page(offline=True, **getattr(request, "param", {}))
    target, events = tmp_path / "report.html", []
    tab.on("request", lambda request: events.append(request.url))
    tab.on("console", lambda message: events.append(message.text))
    tab.on("pageerror", lambda error: events.append(str(error)))

    def open_report(*runs):
        write_report(runs, target)
        tab.goto(target.as_uri())
        tab.wait_for_function("() => document.body.dataset.ready")
        return tab

    yield open_report
    tab.close()
    assert set(events) == {target.as_uri()}


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def curves(tab):
    """What Plotly has drawn: each chart's curves' values, by its title."""
    values = tab.eval_on_selector_all(".plot", "plots => plots.map(plot => plot.data.map(trace => trace.y))")
    assert tab.locator(".plot .scatterlayer .trace").count() == sum(map(len, values))
    return dict(zip(texts(tab, "#charts h3"), values, strict=True))


def test_a_real_run_opens(show, flags):
    from swift import RLHFArguments, rlhf_main

    args = flags(log_completions=True, log_entropy=True)
    history = rlhf_main(RLHFArguments(**args))["log_history"]
    tab = show(args["output_dir"])
    drawn = curves(tab)
    for title, name in [("Reward: Spread", "reward"), ("KL", "kl"), ("Entropy", "entropy/mean")]:
        assert drawn[title] == [pytest.approx([line[name] for line in history])]
    assert {"Reward", "Length", "Gradient norm", "Loss"} <= set(drawn)
    assert "sampling" in tab.inner_text("#costs")
    assert tab.inner_text("#coverage") == "All 16 completions are here."
    rewards = [float(re.search(r"Spread ([\d.]+)", text)[1]) for text in texts(tab, ".completion .facts")]
    assert len(rewards) == 4 and rewards == sorted(rewards, reverse=True)


def test_runs_are_overlaid_with_their_signs_flags_and_costs(show, tmp_path):
    cut_off = lines_of(HEALTHY | STALLED | {"completions/clipped_ratio": 0.75})
    healthy = write_run(tmp_path / "maths/v0-20270101-120000", None, [logged(1)], seed=1, max_completion_length=512)
    tab = show(healthy, write_run(tmp_path / "maths/v1-20270101-130000", cut_off, seed=1, max_completion_length=64))
    assert texts(tab, ".sign h3") == ["No known sign of trouble", "Most completions cut off"]
    assert texts(tab, "#flags th, #flags td") == [
        "Flag",
        "maths/v0",
        "maths/v1",
        "--max_completion_length",
        "512",
        "64",
    ]
    assert curves(tab)["Reward"] == [HEALTHY["reward"], [0.1] * STEPS]
    assert "60.0 s · 75%" in tab.inner_text("#costs") and "saved 15,000 tokens, 75%" in tab.inner_text("#costs")
    tab.select_option("#run", label="maths/v1")
    assert "--log_completions true" in tab.inner_text("#coverage") and not texts(tab, ".completion")


def test_completions_are_browsed_by_step_prompt_and_search(show, tmp_path):
    tab = show(write_run(tmp_path / "run", [], [logged(1), logged(2), logged(3)]))
    tab.select_option("#step", "2")
    tab.click("#groups button:has-text('Where?')")
    assert texts(tab, ".completion pre") == ["best of 2.1", "middling of 2.1", "worst of 2.1"]
    boxes = [card.bounding_box() for card in tab.locator(".completion").all()]
    assert len({box["y"] for box in boxes}) == 1 and boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"]
    tab.check("#follow")
    assert texts(tab, "#groups button") == [f"step {step}Where?reward 0 to 1" for step in (3, 2, 1)]
    tab.uncheck("#follow")
    tab.fill("#search", "WORST of 1.0")
    assert len(texts(tab, "#groups button")) == 1 and texts(tab, "mark") == ["worst of 1.0"]
    tab.fill("#search", "(.*")
    assert tab.inner_text("#groups") == "No group matches." and not texts(tab, ".completion")


def test_all_text_stays_text(show, tmp_path, capfd):
    text, shown, name = HOSTILE + ESCAPES, HOSTILE + ESCAPES_SHOWN, '<a href="x"><b>run\x1b'
    opening = [{"role": "user", "content": text}]
    dialogues = [[*opening, {"role": "assistant", "content": text}, {"role": text, "content": [text]}]] * 3
    lines = [logged(1, [text], messages=dialogues), logged(2, [text], completion=[text] * 3, **{text: [text] * 3})]
    first = write_run(tmp_path / name, lines_of({f"rewards/{text}/mean": 1, f"seconds/{text}": 1}), lines, model=text)
    tab = show(first, write_run(tmp_path / "plain", lines_of({f"rewards/{text}/mean": 2}), model="plain"))
    assert texts(tab, "#group pre") == [shown] * 4
    assert texts(tab, "#charts h3") == [f"Reward: {shown}"]
    assert texts(tab, "#flags td")[1] == shown
    tab.locator(".nsewdrag").hover(force=True)
    tab.wait_for_selector(".hoverlayer .legendtext")
    assert {label.partition(" :")[0] for label in texts(tab, ".legendtext")} == {r'<a href="x"><b>run\x1b', "plain"}
    tab.select_option("#step", "1")
    tab.fill("#search", "</script>")
    assert texts(tab, ".turn.assistant pre") == [shown] * 3 and set(texts(tab, "mark")) == {"</script>"}
    assert tab.evaluate("window.ran") is None and not tab.locator("img, pre b, svg a").count()
    assert not re.search(r"[\x00-\x08\x0b-\x1f\u202e]", tab.inner_text("body") + tab.title())
    assert "\x1b" not in "".join(capfd.readouterr()) + (tmp_path / "report.html").read_text().split("</script>")[0]


def test_the_page_says_that_it_shows_a_part_and_fits_a_phone(show, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "CHARACTERS_OF_COMPLETIONS", 5000)
    preferences = {"rewards/chosen": 1, "rewards/rejected": -1, "eval_pass@1": 0.2, "eval_pass@4": 0.5, "kl": None}
    tab = show(write_run(tmp_path / "run", lines_of(preferences), [logged(step) for step in range(1, 101)]))
    shown = 3 * len(texts(tab, "#groups button"))
    assert f"only a part: {shown} of 600 completions" in tab.inner_text("#coverage")
    assert {title: len(own) for title, own in curves(tab).items()} == {"pass@k": 2, "Implicit rewards": 2}
    tab.set_viewport_size({"width": 380, "height": 700})
    tab.wait_for_function("() => document.documentElement.scrollWidth <= 380")


def test_a_run_opens_before_its_first_log_line_and_owns_up_to_a_line_too_long(show, tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "LONGEST_LINE", 1000)
    run = write_run(tmp_path / "run", [], [logged(1, ["Long? " * 200]), logged(2)])
    (run / "logging.jsonl").unlink()
    tab = show(run)
    assert tab.inner_text("#curves-note") == "Nothing has been logged yet." and not texts(tab, ".sign")
    assert re.search("too long to read.*only a part: 6 of about", tab.inner_text("#coverage"))


def test_the_policy_forbids_the_network(browser, tmp_path):
    write_report([write_run(tmp_path / "run")], tmp_path / "report.html")
    with browser.new_page(offline=True) as tab:
        tab.goto((tmp_path / "report.html").as_uri())
        refusal = """() => new Promise(done => {
            document.addEventListener("securitypolicyviolation", event => done(event.effectiveDirective));
            fetch("data:,").then(() => done("allowed"), () => {});
        })"""
        assert tab.evaluate(refusal) == "connect-src"


PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
REWARD_ONLY = lines_of({"reward": ramp(0, 19)})
IS_UNOBSCURED = """node => {
    const { left, top, height } = node.getClientRects()[0];
    return document.elementFromPoint(left + 2, top + height / 2) === node;
}"""


def test_a_format_1_run_opens(show):
    tab = show(Path(__file__).parent / "fixtures/format1/run")
    assert curves(tab)["Reward"][0] == pytest.approx([0.4698, 0.3004], abs=1e-4)
    assert texts(tab, ".sign h3") == ["Most completions cut off"]


def test_a_diverged_sft_run_has_a_sign_and_no_empty_section(show, make_offline, tmp_path):
    trainer = make_offline("sft", tiny.model(), learning_rate=1e6, max_steps=5, logging_steps=1)
    trainer.train()
    tab = show(tmp_path / "out")
    assert "A non-finite loss or gradient" in texts(tab, ".trouble h3")
    assert texts(tab, "h2:visible") == ["Signs of trouble", "Curves", "Where the time went"]
    assert texts(tab, "nav a:visible") == ["Signs", "Curves", "Time"]
    assert not re.search("GRPO|Diamonds|no tokens", tab.inner_text("body"))


def test_gkd_shows_the_cut_off_sign_when_only_some_steps_sample(show, make_trainer, tmp_path):
    settings = {"lmbda": 0.5, "max_completion_length": 2, "max_steps": 7, "logging_steps": 1}
    make_trainer(tiny.model(), teacher=tiny.model(seed=1), **settings).train()
    run = read_run(find_run(tmp_path / "out"))
    assert 0 < len(run.values("completions/clipped_ratio")) < len(run.values("loss"))
    tab = show(tmp_path / "out")
    assert texts(tab, ".sign h3") == ["Most completions cut off"] and "GRPO" not in tab.inner_text("body")


def test_close_rewards_are_distinguishable_and_fractions_stay_within_1(show, tmp_path):
    metrics = {"reward": ramp(100.3, 100.319), "completions/clipped_ratio": 1.0, "frac_reward_zero_std": 0.0}
    line = logged(1, ["Who?"], total_reward=[100.3141, 100.3, 100.3142], score=[12345.5] * 3)
    tab = show(write_run(tmp_path / "run", lines_of(metrics), [line]))
    assert texts(tab, ".completion h3") == ["#1 · reward 100.3142", "#2 · reward 100.3141", "#3 · reward 100.3"]
    assert "score 12,345.5" in tab.inner_text("#group") and "100.3 to 100.314" in tab.inner_text("#groups")
    assert texts(tab, ".readout")[0] == "step 20: training 100.319"
    _, *ranges = tab.eval_on_selector_all(".plot", "plots => plots.map(plot => plot.layout.yaxis.range)")
    assert ranges == [pytest.approx([0, 1], abs=0.05)] * 2


RENDERED_PROMPTS = [
    "<|im_start|>system\nBoilerplate<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n",
    "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBoilerplate<|eot_id|><|start_header_id|>user"
    "<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
    "<bos><|turn>user\n{}<turn|>\n<|turn>model\n",
    "<s>[SYSTEM_PROMPT]Boilerplate[/SYSTEM_PROMPT][INST]{}[/INST]",
    "<|start|>system<|message|>Boilerplate<|end|><|start|>user<|message|>{}<|end|><|start|>assistant",
]


def test_search_matches_content_only(show, tmp_path):
    questions, runs = ["Who is the user?", "Why <think> first?"], []
    for index, template in enumerate(RENDERED_PROMPTS):
        line = logged(1, [template.format(question) for question in questions], finish_reason=["length"] * 6)
        runs.append(write_run(tmp_path / f"run{index}", [], [line]))
    tab = show(*runs)
    search = """words => words.map(word => {
        const input = document.getElementById("search");
        input.value = word;
        input.dispatchEvent(new Event("input"));
        return [...document.querySelectorAll("#groups button span:nth-child(2)")].map(span => span.textContent);
    })"""
    absent_words = ["length", "assistant", "model", "system", "boilerplate", "start", "turn", "INST", "bos"]
    for index in range(len(runs)):
        tab.select_option("#run", str(index))
        assert tab.evaluate(search, absent_words) == [[]] * len(absent_words)
        assert tab.evaluate(search, ["think", "user"]) == [questions[1:], questions[:1]]
        assert texts(tab, "mark") == ["user"]


@pytest.mark.parametrize("show", [{}, PHONE], indirect=True, ids=["desktop", "phone"])
def test_search_scrolls_to_its_match(show, tmp_path):
    filler = "filler\n" * 200
    line = logged(1, [f"{filler}first{filler}"], completion=[filler, f"{filler}second{filler}", filler])
    tab = show(write_run(tmp_path / "run", REWARD_ONLY, [line]))
    for word in ["second", "first"]:
        tab.fill("#search", word[:3])
        tab.keyboard.type(word[3:])
        assert tab.locator("mark").evaluate(IS_UNOBSCURED) and tab.locator("#search").evaluate(IS_UNOBSCURED)


def test_controls_agree_with_the_list_after_back(show, tmp_path):
    tab = show(write_run(tmp_path / "run", [], [logged(1), logged(2)]))
    tab.check("#follow")
    tab.select_option("#step", "1")
    tab.fill("#search", "best")
    tab.goto("about:blank")
    tab.go_back()
    tab.wait_for_function("() => document.body.dataset.ready")
    assert (tab.input_value("#step"), tab.input_value("#search"), tab.is_checked("#follow")) == ("", "", False)
    assert len(texts(tab, "#groups button")) == 4


@pytest.mark.parametrize("show", [PHONE], indirect=True, ids=["phone"])
def test_a_phone_shows_whole_prompts_and_scrolls_over_charts(show, tmp_path):
    prompt = "A farmer has 48 apples and sells 7 each day. How many apples remain after five days?"
    tab = show(write_run(tmp_path / "run", REWARD_ONLY, [logged(1, [prompt])]))
    assert tab.get_by_role("button").get_by_text(prompt).evaluate("node => node.scrollWidth <= node.clientWidth")
    box = tab.locator(".nsewdrag").bounding_box()
    x, y = box["x"] + box["width"] * 9 / 19, box["y"] + box["height"] - 10
    tab.touchscreen.tap(x, y)
    tab.wait_for_function("() => document.querySelector('.readout').textContent === 'step 10: training 9'")
    session = tab.context.new_cdp_session(tab)
    for index, event_type in enumerate(["touchStart", *["touchMove"] * 6]):
        points = [{"x": x + 4 * index, "y": y - 25 * index}]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    tab.wait_for_function("() => scrollY > 100")
    assert tab.locator(".plot").evaluate("plot => plot.layout.xaxis.autorange && plot.layout.yaxis.autorange")


def test_the_keyboard_reaches_chart_values_and_the_list_is_one_tab_stop(show, tmp_path):
    tab = show(write_run(tmp_path / "run", REWARD_ONLY, [logged(step) for step in range(1, 11)]))
    tab.focus("nav a:last-child")
    for key in ["Tab", "Home", "ArrowRight", "PageDown"]:
        tab.keyboard.press(key)
    assert tab.inner_text(".readout") == tab.get_attribute(":focus", "aria-valuetext") == "step 12: training 11"
    tab.focus("#follow")
    for key in ["Tab", "End", "ArrowUp"]:
        tab.keyboard.press(key)
    assert texts(tab, ".completion pre")[0] == "best of 1.0"
    assert tab.locator(":focus span").first.evaluate(IS_UNOBSCURED)
    tab.keyboard.press("Shift+Tab")
    assert tab.get_attribute(":focus", "id") == "follow"
