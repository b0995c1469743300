// Runs a tool loop in the Vercel AI SDK, and prints the answer. Usage: BASE_URL KEY MODEL whole|streamed
import { createRequire } from "node:module";

const require = createRequire(import.meta.url); // unlike `import`, it searches NODE_PATH
const { createOpenAI } = require("@ai-sdk/openai");
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const [baseURL, apiKey, name, mode] = process.argv.slice(2);
const weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `Sleet in ${city}`,
});
const result = await (mode === "streamed" ? streamText : generateText)({
  model: createOpenAI({ baseURL, apiKey }).responses(name),
  prompt: "What is the weather in Oslo?",
  tools: { weather },
  stopWhen: stepCountIs(3),
  maxRetries: 0,
});
console.log(await result.text);
