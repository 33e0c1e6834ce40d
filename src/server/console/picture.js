// Pictures as JPEG data URLs that fit in one message of a data channel.

const MAX_CHARACTERS = 200_000;
const LONGEST_SIDE = 768;

/**
 * @param {CanvasImageSource} source
 * @param {number} width
 * @param {number} height
 */
export function encode(source, width, height) {
  for (let scale = Math.min(1, LONGEST_SIDE / Math.max(width, height)); ; scale *= 0.8) {
    const canvas = Object.assign(document.createElement("canvas"), { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
    const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    // A JPEG would make what is transparent black.
    pen.fillStyle = "white";
    pen.fillRect(0, 0, canvas.width, canvas.height);
    pen.imageSmoothingQuality = "high";
    pen.drawImage(source, 0, 0, canvas.width, canvas.height);
    const url = canvas.toDataURL("image/jpeg", 0.85);
    if (url.length <= MAX_CHARACTERS) return url;
  }
}

/** From any format that the browser can decode. @param {File} file */
export async function read(file) {
  const bitmap = await createImageBitmap(file).catch((cause) => {
    throw new Error("That file is not a picture that this browser can read.", { cause });
  });
  const url = encode(bitmap, bitmap.width, bitmap.height);
  bitmap.close();
  return url;
}
