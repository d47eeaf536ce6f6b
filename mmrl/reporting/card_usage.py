"""Writes the part of a model card that says how to use the model: its prompts, and code for plain transformers."""

import re
from collections.abc import Sequence
from random import Random

from PIL import Image

from mmrl.config.schema import Config
from mmrl.core.console import notice, printable
from mmrl.core.episode import plays_episodes
from mmrl.core.sample import IMAGE_MARKER, VIDEO_MARKER, Sample, Video
from mmrl.core.trajectory import PreparedPrompt, SampleIndex
from mmrl.data.inputs import InputSource
from mmrl.data.prefetch import decode
from mmrl.data.routing import Router
from mmrl.data.source_record import UsualRow
from mmrl.models.chat_format import MARKERS
from mmrl.models.family import Family
from mmrl.rollout.prompts import PromptPreparer

_QUESTION = "YOUR QUESTION"
_CODE = """\
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained({folder!r})
model = AutoModelForImageTextToText.from_pretrained({folder!r})
{opening}
messages = [
{messages}
]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"{options}
)
output = model.generate(**inputs, max_new_tokens={max_new_tokens}, do_sample=False, repetition_penalty=1.0)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_OPEN_IMAGE = 'image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")'
_OPEN_VIDEO = """\
with av.open("clip.mp4") as clip:
    frames = [frame.to_image() for frame in clip.decode(video=0)]
    fps = float(clip.streams.video[0].average_rate)
count = min(len(frames), {count})
indices = [(2 * number + 1) * len(frames) // (2 * count) for number in range(count)]
metadata = {{"total_num_frames": len(frames), "fps": fps, "duration": len(frames) / fps, "frames_indices": indices}}
video = [ImageOps.contain(frames[index], ({side}, {side})) for index in indices]"""
_VIDEO_OPTIONS = 'processor_kwargs={"video_metadata": [metadata], "do_sample_frames": False}'


def example_prompts(config: Config, family: Family, usual_rows: Sequence[UsualRow]) -> list[PreparedPrompt]:
    """Returns a prompt for each kind of row. `config` is that of the checkpoint's stage, with its plugins loaded."""
    router = Router(config.tasks)
    prompts = []
    for usual in usual_rows:
        try:
            prompts.append(_example_prompt(usual, config, family, router))
        except Exception as error:  # a plugin may need more of a row than the example has
            notice(f"The model card shows no prompt for {usual.task}, since an example cannot be made: {error}")
    return prompts


def usage_section(config: Config, family: Family, examples: Sequence[PreparedPrompt], folder: str) -> list[str]:
    """Returns lines of Markdown."""
    lines = [
        "\n## Using it\n",
        "This asks as training did, and writes the answers in pixels of the original image, or in seconds:\n",
        _fenced(f"mmrl predict {folder} FILES -o answers.jsonl --draw drawn", "bash"),
    ]
    prompts: dict[str, PreparedPrompt] = {}
    for prompt in examples:
        prompts.setdefault("\n\n".join(f"{message.role}: {message.content}" for message in prompt.messages), prompt)
    for text, prompt in prompts.items():
        lines += [f"\nThis is the prompt for {_described(prompt)}:\n", _fenced(printable(text), "text")]
    if not prompts:
        return lines

    # An image needs less code than a video.
    prompt = min(prompts.values(), key=lambda prompt: len(prompt.sample.videos))
    lines += ["\nIn plain transformers:\n", _fenced(_code(prompt, config, family, folder), "python")]
    if prompt.sample.images:
        lines.append(f"\n{_coordinates(family)}")
    if plays_episodes(Router(config.tasks).task(prompt.sample.task), prompt.context.options):
        lines.append("\nThat is only the model's first turn. `mmrl predict` also runs its tools, and lets it go on.")
    return lines


def _example_prompt(usual: UsualRow, config: Config, family: Family, router: Router) -> PreparedPrompt:
    picture = Image.new("RGB", (320, 240))
    if usual.has_videos:
        sample = Sample(videos=[Video.from_frames([picture] * 8, fps=2)], source=usual.source)
    else:
        sample = Sample(images=[picture], source=usual.source)
    question = _QUESTION if usual.questions_differ else None
    source = InputSource([sample], [usual], config.data.train, router, usual.task, question)
    decoded = decode(source.problem(0), config, family)
    index = SampleIndex(key=0, source=0, index=0, progress=1.0)
    return PromptPreparer(family, config, training=False).start(decoded, index, Random(0))()


def _described(prompt: PreparedPrompt) -> str:
    task = re.sub(r"[^\w .-]", "", prompt.sample.task)
    return f"`{task}`, on a video of 4 seconds" if prompt.sample.videos else f"`{task}`"


def _code(prompt: PreparedPrompt, config: Config, family: Family, folder: str) -> str:
    """A row's text goes in through `repr`, so that it stays text."""
    media = {IMAGE_MARKER: '{"type": "image", "image": image}', VIDEO_MARKER: '{"type": "video", "video": video}'}
    messages = []
    for message in prompt.messages:
        pieces = [piece for piece in MARKERS.split(message.content) if piece]
        parts = [media.get(piece, f'{{"type": "text", "text": {piece!r}}}') for piece in pieces]
        messages.append(f'    {{"role": {message.role!r}, "content": [{", ".join(parts)}]}},')
    has_videos = bool(prompt.sample.videos)
    video = config.model.video
    open_video = _OPEN_VIDEO.format(count=video.max_frames, side=round(video.max_pixels**0.5))
    options = [f"{name}={value!r}" for name, value in family.template_keywords(prompt.segment.options).items()]
    if has_videos:
        options.append(_VIDEO_OPTIONS)
    code = _CODE.format(
        folder=folder,
        opening=open_video if has_videos else _OPEN_IMAGE,
        messages="\n".join(messages),
        options="".join(f",\n    {option}" for option in options),
        max_new_tokens=config.rollout.max_new_tokens,
    )
    return f"import av\n{code}" if has_videos else code


def _coordinates(family: Family) -> str:
    if not family.speaks_pixels:
        return "Any coordinates in the answer run from 0 to 1000 over the image's width and height."
    return (
        "Any coordinates in the answer are pixels of the resized image, whose height and width are "
        '`inputs["image_grid_thw"][0, 1:] * processor.image_processor.patch_size`.'
    )


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks in the text, which therefore cannot end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
