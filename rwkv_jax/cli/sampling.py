"""The options that `generate` and `chat` share. Each command has its own defaults."""

from typing import Annotated

from typer import Option

After = Annotated[str | None, Option("--after", metavar="SNAPSHOT", help="A snapshot to go on from.")]
MaxTokens = Annotated[int, Option("--max-tokens", min=0, help="The most tokens to generate.")]
Temperature = Annotated[float, Option("-t", "--temperature", min=0, help="0 is greedy.")]
TopP = Annotated[
    float,
    Option(
        "-p", "--top-p", "--top_p", min=0, max=1, help="Keep the likeliest tokens, up to this probability."
    ),
]
TopK = Annotated[int, Option("-k", "--top-k", "--top_k", min=0, help="Keep this many tokens; 0 keeps all.")]
PresencePenalty = Annotated[float, Option(help="Taken from the logit of each token generated so far.")]
FrequencyPenalty = Annotated[float, Option(help="Taken from it again for each time that it was generated.")]
PenaltyDecay = Annotated[float, Option(help="Multiplies those counts after each token.")]
Seed = Annotated[int | None, Option("--seed", help="Makes the text repeatable. [default: a new one]")]
