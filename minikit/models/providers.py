"""What is known of each provider beyond the catalogue: keys, addresses and default models."""

from collections.abc import Mapping
from typing import NamedTuple


class Provider(NamedTuple):
    keys: tuple[str, ...] = ()  # variables that may hold its key
    needs_key: bool = True  # False where there are other credentials, or none
    urls: tuple[str, ...] = ()  # variables that may hold a base URL
    version: str = "v1"  # added to a base URL that has no version
    default: str | None = None
    digest: str | None = None


# With several keys set, the first provider here that has a default wins.
PROVIDERS = {
    "anthropic": Provider(
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        urls=("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        default="claude-sonnet-5-5",
        digest="claude-haiku-5-5",
    ),
    "openai": Provider(
        ("OPENAI_API_KEY",),
        urls=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        default="gpt-6.2-sol",
        digest="gpt-6-luna",
    ),
    "gemini": Provider(
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        urls=("GEMINI_API_BASE",),
        version="v1beta",
        default="gemini/gemini-3.8-flash",
        digest="gemini/gemini-3.5-flash-lite",
    ),
    "deepseek": Provider(
        ("DEEPSEEK_API_KEY",),
        default="deepseek/deepseek-v4-pro",
        digest="deepseek/deepseek-v4-flash",
    ),
    "mistral": Provider(
        ("MISTRAL_API_KEY",),
        default="mistral/mistral-large-latest",
        digest="mistral/mistral-small-latest",
    ),
    "xai": Provider(("XAI_API_KEY",), default="xai/grok-4.7"),
    "moonshot": Provider(("MOONSHOT_API_KEY",), default="moonshot/kimi-k3"),
    "groq": Provider(
        ("GROQ_API_KEY",),
        default="groq/openai/gpt-oss-120b",
        digest="groq/openai/gpt-oss-20b",
    ),
    "openrouter": Provider(("OPENROUTER_API_KEY", "OR_API_KEY")),
    "together_ai": Provider(("TOGETHERAI_API_KEY", "TOGETHER_API_KEY", "TOGETHER_AI_API_KEY")),
    "fireworks_ai": Provider(("FIREWORKS_API_KEY", "FIREWORKS_AI_API_KEY")),
    "cerebras": Provider(("CEREBRAS_API_KEY",)),
    "cohere_chat": Provider(("COHERE_API_KEY", "CO_API_KEY"), version=""),
    "dashscope": Provider(("DASHSCOPE_API_KEY",)),
    "deepinfra": Provider(("DEEPINFRA_API_KEY",)),
    "minimax": Provider(("MINIMAX_API_KEY",)),
    "nvidia_nim": Provider(("NVIDIA_NIM_API_KEY",)),
    "perplexity": Provider(("PERPLEXITYAI_API_KEY", "PERPLEXITY_API_KEY"), version=""),
    "sambanova": Provider(("SAMBANOVA_API_KEY",)),
    "zai": Provider(("ZAI_API_KEY",)),
    "azure": Provider(("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"), needs_key=False, version=""),
    "azure_ai": Provider(("AZURE_AI_API_KEY",), needs_key=False, version=""),
    "bedrock": Provider(("AWS_BEARER_TOKEN_BEDROCK",), needs_key=False, version=""),
    "vertex_ai": Provider(needs_key=False, version=""),
    "ollama_chat": Provider(
        ("OLLAMA_API_KEY",), needs_key=False, urls=("OLLAMA_API_BASE",), version=""
    ),
    "hosted_vllm": Provider(("HOSTED_VLLM_API_KEY",), needs_key=False),
    "lm_studio": Provider(("LM_STUDIO_API_KEY",), needs_key=False),
    "litellm_proxy": Provider(("LITELLM_PROXY_API_KEY",), needs_key=False),
}

# litellm finds the credentials of a provider that is not listed above.
OTHER_PROVIDER = Provider(needs_key=False, version="")

# litellm's `ollama/` uses the endpoint that has no tool calls.
SYNONYMS = {"ollama": "ollama_chat", "bedrock_converse": "bedrock", "cohere": "cohere_chat"}

OTHER_KEYS = ("AZURE_AD_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CODESTRAL_API_KEY", "OPENAI_ADMIN_KEY")


def first_set(names: tuple[str, ...], environ: Mapping[str, str]) -> str | None:
    """The first of these variables that has a value."""
    return next((name for name in names if environ.get(name, "").strip()), None)
