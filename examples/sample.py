"""Continues a prompt with an exported model, using nothing but transformers."""

import argparse

import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run's model/ folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=80)
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=arguments.tokens, do_sample=True, temperature=0.7, pad_token_id=tokenizer.eos_token_id
    )
    print(tokenizer.decode(output[0]))


if __name__ == "__main__":
    main()
