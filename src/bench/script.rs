//! What the benchmarks' callers say.

pub const QUESTIONS: [&str; 10] = [
    "What is the capital of Italy?",
    "How many legs does a spider have?",
    "Who painted the Mona Lisa?",
    "Give me a quick idea for dinner.",
    "What is the tallest mountain in the world?",
    "Why do leaves fall in the autumn?",
    "How long should I boil an egg?",
    "Which language do people speak in Brazil?",
    "Tell me something about the moon.",
    "What do bees make?",
];

/// These call for a few sentences.
pub const OPEN_QUESTIONS: [&str; 11] = [
    "Explain how bees make honey.",
    "Why is the sky blue during the day?",
    "Describe how to bake a loaf of bread.",
    "Tell me about the history of Rome.",
    "How do plants turn sunlight into food?",
    "Explain why the seasons change.",
    "Describe a good morning routine.",
    "Tell me how a steam engine works.",
    "What should I know about keeping a dog?",
    "Describe the planets of the solar system.",
    "Explain how rain is formed.",
];

/// The speaker hesitates at the bar.
pub const HESITATIONS: [&str; 15] = [
    "I would like to book a table for| four people on Friday.",
    "Can you tell me| how far it is to the station?",
    "What is the best way to| learn a new language?",
    "My sister and I| are planning a trip to Spain.",
    "I was wondering whether you| could recommend a good book.",
    "Please remind me to call| the dentist tomorrow morning.",
    "The last time I went there it was| closed for the winter.",
    "How much does it cost| to send a letter to Canada?",
    "I need a recipe that uses| carrots and some cold rice.",
    "If it rains this weekend| what can we do indoors?",
    "Which is bigger, the Atlantic or| the Indian Ocean?",
    "I think my computer might| have a problem with its battery.",
    "Could you explain why the| price of bread keeps going up?",
    "We are looking for a small| hotel near the old town.",
    "When I was younger I always wanted| to play the piano.",
];

pub const INTERRUPTIONS: [&str; 15] = [
    "Can you say that more slowly?",
    "Hold on, I have another question.",
    "Actually, tell me about the weather.",
    "What did you mean by that?",
    "Sorry, I have to go now.",
    "I wanted to ask about something else.",
    "That is not what I asked for.",
    "Let me stop you there.",
    "How much longer will this take?",
    "No, I meant the other one.",
    "My phone is ringing, one moment.",
    "Skip to the end, please.",
    "Okay, but what about the price?",
    "Is there a shorter version?",
    "Before you go on, spell that name.",
];

pub const LONE_WORDS: [&str; 5] = ["Wait.", "Stop.", "No.", "Sorry?", "Louder!"];

pub const BACKCHANNELS: [&str; 9] =
    ["Mm-hmm.", "Yeah.", "Uh-huh.", "Okay.", "Right.", "I see.", "Yes.", "Sure.", "Oh."];

/// Asks for a reply that is long enough to talk over.
pub const STORY: &str = "Describe, in five long sentences, what happens on a farm during one year.";

/// An exchange that the server is shown twice, so that even a small model repeats it. An answer is said over its end.
pub const ENQUIRY: &str = "Do you have a table?";
pub const OFFER: &str = "There is a table for two at seven o'clock. Shall I book it for you?";
pub const ANSWERS: [&str; 5] = ["Yes.", "Yeah.", "Okay.", "Sure.", "Uh-huh."];

pub const DIGITS: [&str; 10] =
    ["Zero.", "One.", "Two.", "Three.", "Four.", "Five.", "Six.", "Seven.", "Eight.", "Nine."];

/// The question is typed, and a correction is spoken at once.
pub const MISTAKEN_QUESTION: &str = "What is the capital of France?";
pub const CORRECTIONS: [&str; 3] = [
    "No, what is the capital of Italy?",
    "Sorry, I meant the capital of Italy.",
    "Actually, tell me the capital of Italy.",
];
pub const CORRECTED_ANSWER: &str = "Rome";

pub const TRANSCRIPTION_PROMPT: &str = "A call to a dental clinic about an appointment for a crown.";
