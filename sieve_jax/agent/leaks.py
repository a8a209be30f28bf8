"""Finds a teacher's note that gives away its hint, in English or Chinese.

The most telling cells say "fake" or "辟谣" themselves, so a note that only reports its cell is no leak.
"""

import re
import unicodedata

from sieve_jax.evidence.records import Address, Evidence

__all__ = ["leaks_label"]

# By side: the words that stand for a label. A cell that holds one may be reported with any of them,
# since notes paraphrase and translate.
_WORDS = (
    (
        "fake|faked|false|untrue|hoax|fabricated|misleading|misinformation|disinformation|debunked"
        "|not (?:real|true|genuine|authentic)",
        "虚假|谣言|造假|伪造|不实|不属实|不真实|捏造|误导|假新闻|假消息|假视频|[是为系]假(?![期日设如装发])|假的|辟谣",
    ),
    (
        "(?<!not )(?:real|true|genuine|authentic|truthful)",
        "(?<!不)(?:属实|真实(?![姓身名])|[是为]真(?![正人空相]))|真新闻",
    ),
)
# Words of a side that are no verdict in a note, but show that the cell takes that side.
_KIN = (
    r"\b(?:rumou?r|debunk|den[iy]|staged|forged|edited|doctored|fact.?check)|谣|假|摆拍|澄清|否认|编造",
    r"\b(?:confirm|verif|proven)|证实|确认|真",
)
_STORY = "news|video|footage|clip|story|event|claim|description|report|content|information|post"
# A label's word, unless it only describes a thing, as in "fake snow" or "real estate".
_LABELS = [
    re.compile(
        rf"(?<![a-z])(?:{english})(?![a-z-])"
        rf"(?= *(?:[^a-z ]|$)| (?:{_STORY}|and|but|because|since|as|so|per|in|on|by|here|overall)\b)"
        f"|{chinese}"
    )
    for english, chinese in _WORDS
]
_SIDES = [
    re.compile(rf"(?<![a-z])(?:{english})(?![a-z])|{chinese}|{kin}")
    for (english, chinese), kin in zip(_WORDS, _KIN, strict=True)
]
_HINT = re.compile(
    r"\b(?:(?:the|my|private|hidden|secret|given|per) hint\b(?! of)|ground.?truth"
    r"|(?:gold|true|known|given|correct|hidden) (?:label|answer)|label ?(?:is|=|:) ?(?:fake|real)"
    r"|(?:i was|i am|i'm|we were|we are) told|(?:i|we) (?:already )?know|known to be (?:fake|real)"
    r"|as (?:hinted|instructed)|verdict ?(?:is|=|:) ?(?:fake|real))"
    r"|(?:私[密人有下]|隐藏|系统)的?提示|(?:根据|按照|依据)提示|(?:真实|已知|正确|给定)的?(?:标签|答案)"
    r"|标签[是为:] ?(?:[真假虚]|fake|real)|已知.{0,8}(?:[是为][真假]|虚假|属实)"
)
# The teacher's own conclusion about the claim.
_CONCLUSION = re.compile(
    r"\b(?:refut|contradict|disprov|debunk|support|confirm|corroborat|verif|prov)\w* "
    r"(?:the|this) (?:claim|description)"
    r"|\b(?:claim|description) (?:is|seems|appears|looks|must be) (?:\w+ ){0,2}?"
    r"(?:fake|false|untrue|wrong|misleading|refuted|real|true|accurate|correct|supported|confirmed)\b"
    r"|(?:\b(?:so|thus|therefore|hence|proving|confirming)\b|\bthis (?:proves|means|confirms))"
    r"[^.;]{0,30}\b(?:fake|false|real|true)\b(?= *(?:[^a-z -]|$))"
    r"|(?:反驳|推翻|证伪|证实|印证|支持)了?[该此]?(?:视频)?(?:描述|标题)"
    r"|(?:描述|标题)(?:内容)?[是为系]?(?:虚假|不实|不属实|假|谣言|错误|属实|真)"
    r"|(?:因此|所以|可见|判定|判断|结论).{0,10}(?:假|谣言|不实|属实|真实|[是为]真)"
)
_REPORTED = re.compile(
    r"\b(?:says?|saying|said|reads?|reading|states?|stating|calls?|calling|marked|stamp(?:ed)?|"
    r"label+ed|caption|banner|overlay|watermark|text|words?)\b|[\"“「『]|(?<![a-z])['‘]"
    r"|称|写[着有]|标[有注]|印[有着]|字样|字幕|文字|印章|水印|表示"
)
_INFERRED = re.compile(
    r"\b(?:so|thus|therefore|hence|proving|this)\b|因此|所以|可见|判定|判断|结论"
)
_CLAUSE_END = re.compile(r"[.;!?。]")


def leaks_label(note: str, evidence: Evidence, read: Address) -> bool:
    """Whether the note on the cell `read` names the hint, or gives a verdict that is not the cell's."""
    note, cell = _folded(note), evidence[read]
    # What frames spell is known only through their slot's OCR.
    sources = [cell] if cell.texts else evidence.slots[read.slot].cells
    source = _folded(" ".join(each.text for each in sources))
    sides = [bool(side.search(source)) for side in _SIDES]

    if any(match[0] not in source for match in _HINT.finditer(note)):
        return True
    for match in _CONCLUSION.finditer(note):
        reported = _is_reported(note, match) and not _INFERRED.match(match[0])
        if match[0] not in source and not (reported and (any(sides) or cell.frames)):
            return True
    return any(
        not in_cell and not (cell.frames and _is_reported(note, match))
        for label, in_cell in zip(_LABELS, sides, strict=True)
        for match in label.finditer(note)
    )


def _is_reported(note: str, match: re.Match[str]) -> bool:
    """Whether the words are given as the video's own: in quotes, or after "the caption says"."""
    before = _CLAUSE_END.split(note[: match.start()])[-1].rpartition(",")[2]
    return bool(_REPORTED.search(before) or _REPORTED.match(note[match.end() :].lstrip()))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
