"""Continues a prompt with a model that starts in host memory, and that may be larger than the GPU."""

import argparse

import transformers

import framework


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model's name or folder")
    parser.add_argument("prompt")
    parser.add_argument("--gpu-memory", help="for the weights, such as 8GiB")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    inputs = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)
    with framework.stream(model, inputs, device=arguments.device, gpu_memory=arguments.gpu_memory) as streamed:
        print(streamed.plan)
        output = model.generate(**inputs.to(model.device), max_new_tokens=arguments.tokens, do_sample=False)
    print(tokenizer.decode(output[0]))


if __name__ == "__main__":
    main()
