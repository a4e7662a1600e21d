// Makes one call with Node's `openai` package, and prints [text, prompt tokens, completion tokens].
// node client.mjs PROJECT BASE_URL chat|responses STREAM CAP
import { createRequire } from "node:module";

const [project, baseURL, api, streamed, cap] = process.argv.slice(2);
const { OpenAI } = createRequire(`${project}/`)("openai");
const client = new OpenAI({ baseURL, apiKey: "sk-live", maxRetries: 0 });
const stream = streamed === "True";
const common = { model: "smol", temperature: 0 };

async function chat() {
  const request = { ...common, messages: [{ role: "user", content: "Hi" }], max_tokens: Number(cap) };
  const { choices, usage } = stream
    ? await client.chat.completions.stream({ ...request, stream_options: { include_usage: true } }).finalChatCompletion()
    : await client.chat.completions.create(request);
  return [choices[0].message.content, usage.prompt_tokens, usage.completion_tokens];
}

async function responses() {
  const answer = await client.responses.create({ ...common, input: "Hi", max_output_tokens: Number(cap), stream });
  if (!stream) return [answer.output_text, answer.usage.input_tokens, answer.usage.output_tokens];
  let text = "";
  let usage;
  for await (const event of answer) {
    if (event.type === "response.output_text.delta") text += event.delta;
    usage = event.response?.usage ?? usage;
  }
  return [text, usage.input_tokens, usage.output_tokens];
}

console.log(JSON.stringify(await { chat, responses }[api]()));
